from bossflow.cli import main

main()
