"""A hook that gives the site its menu from the README's table of pages."""

import re
from pathlib import Path


def on_config(config):
    readme = Path(__file__).with_name("README.md").read_text("utf-8")
    pages = re.findall(r"^\| \[(.+?)\]\(docs/(\S+?\.md)\) \|", readme, re.MULTILINE)
    config.nav = [{"Home": "index.md"}, {"Manual": [{title: page} for title, page in pages]}]
