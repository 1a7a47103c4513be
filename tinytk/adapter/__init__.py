"""Every use of tinygrad's internals, and every patch to it. Moving to another tinygrad starts here."""

from . import version

version.check()
