"""A hook that gives the site its menu from the README's table of pages."""

import re
from pathlib import Path


def on_config(config):
    readme = Path(__file__).with_name("README.md").read_text("utf-8")
    _, table = readme.split("\n## Manual\n")
    config.nav = [{"Home": "index.md"}]
    for row in table.splitlines():
        if job := re.match(r"\| \*\*(.+?)\*\* \|", row):
            pages = []
            config.nav.append({job[1]: pages})
        elif page := re.match(r"\| \[(.+?)\]\(docs/(\S+?\.md)\) \|", row):
            title, file = page.groups()
            pages.append({title: file})
