"""Help and usage errors, which some pairs of Typer and Click that pip will install get wrong."""

import pytest

from auxfed.cli import app


@pytest.mark.parametrize("name", [each.callback.__name__ for each in app.registered_commands])
def test_each_command_has_help_and_names_a_wrong_option(cli, name):
    status, output = cli(name, "--help")
    assert status == 0 and "Usage:" in output
    status, output = cli(name, "--wrong")
    assert status == 2 and "--wrong" in output


def test_a_missing_argument_is_named(cli):
    status, output = cli("resume")
    assert status == 2 and "missing argument 'folder'" in output.lower()
