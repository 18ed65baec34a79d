"""Each release has a version of its own, and a section of the changelog."""

import re

from packaging.version import Version

import accel
from helpers import TESTS

VERSION = "0.1.0"  # of the last release


def test_the_changelog_has_this_version_and_then_the_last_release():
    sections = re.findall(r"^## (.*)", (TESTS.parent / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert sections[:2] == [accel.__version__, VERSION]
    assert Version(accel.__version__) > Version(VERSION)
