"""Running the CLI in a real process, forked from one that has already paid for the imports."""

import multiprocessing
import os
import sys

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["bossflow.cli.commands", "bossflow.evaluation.charts", "diffusers.models.unets.unet_2d", "peft", "torch._dynamo"]
)


def _main(arguments, output, limits):
    import resource

    from bossflow.cli import main

    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    sys.stdout = os.fdopen(1, "w", encoding="ascii")  # the plainest terminal
    for name, value in limits.items():
        resource.setrlimit(getattr(resource, name), (value, value))
    sys.argv = ["bossflow", *map(str, arguments)]
    main()


def start(*arguments, **limits):
    """The process, and a pipe of all that it prints."""
    reader, writer = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=_main, args=(arguments, writer, limits))
    process.start()
    writer.close()
    return process, reader


def attempt(*arguments, **limits):
    process, reader = start(*arguments, **limits)
    with open(reader.fileno(), closefd=False) as pipe:
        output = pipe.read()
    process.join()
    return process.exitcode, output


def run(*arguments):
    status, output = attempt(*arguments)
    assert status == 0, output
    return output


def refusal(*arguments, **limits):
    status, output = attempt(*arguments, **limits)
    assert status == 1, output
    assert "Traceback" not in output, output
    assert output.splitlines()[-1].startswith("error: "), output
    return output.splitlines()[-1]


def results(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
