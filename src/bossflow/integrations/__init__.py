"""Adapters to other tools. The core never imports them."""
