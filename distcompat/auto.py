"""Importing this module turns distcompat on, as ``distcompat.install()`` does."""

from distcompat.api.install import install

install()
