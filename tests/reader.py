"""Follows a page of the manual as a reader would, but with `auxfed` in this process."""

import runpy
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import typer
import yaml

from auxfed import Experiment
from auxfed.cli import app
from auxfed.config.choices import check_choices
from auxfed.config.messages import all_keys
from auxfed.sweeps.spec import read_sweep
from auxfed_common.settings.algorithm import AlgorithmSettings
from support import ROOT

COMMANDS = typer.main.get_command(app).commands
_KEYS = {*all_keys(Experiment), *(f"algorithm.{key}" for key in AlgorithmSettings.known_keys())}


def commands_in(script):
    """Yields each command's line, and its words, among which `&` and the like stand alone."""
    for line in script.replace("\\\n", "").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        if words := list(lexer):
            yield line, words


def check(block, folder):
    """Checks what can be known of a block without running it."""
    if source := block.marks.get("from"):
        assert block.code in (ROOT / source).read_text(), f"{block.place} differs from {source}"
    if block.language == "python":
        compile(block.code, block.place, "exec")
    elif block.language == "yaml":
        (folder / "checked.yaml").write_text(block.code)
        for candidate in read_sweep(folder / "checked.yaml", []).candidates:
            check_choices(candidate.experiment)
    elif block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
        for _, words in commands_in(block.code):
            if "auxfed" in words[:-1]:
                _check_command(*words[words.index("auxfed") + 1 :])


def _check_command(name, *arguments):
    arguments = [word for word in arguments if word != "&"]
    given = COMMANDS[name].make_context(name, arguments).params
    words = [*(given.get("arguments") or ()), *(given.get("overrides") or ())]
    for key in (word.partition("=")[0] for word in words if "=" in word and name != "flower"):
        is_known = any(f"{key}.".startswith(f"{k}.") or k.startswith(f"{key}.") for k in _KEYS)
        assert is_known or key.startswith(("sweep.", "stability.")), f"there is no key {key}"


class Reader:
    """Runs blocks in the current folder. The Python ones share their names, as in a notebook."""

    def __init__(self, cli, monkeypatch):
        self._cli, self._monkeypatch, self._folder = cli, monkeypatch, Path.cwd()
        self._names, self._count = {}, 0
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")

    def follow(self, block):
        self._count += 1
        if name := block.marks.get("file"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(block.code)
            if name.endswith(".py"):  # a reader's process has no namesake from the tests
                self._monkeypatch.delitem(sys.modules, Path(name).stem, raising=False)
        elif block.language == "python":
            self._python(block)
        elif block.language == "yaml":
            Path(file := f"block-{self._count}.yaml").write_text(block.code)
            command = min(yaml.safe_load(block.code).keys() & {"sweep", "stability"} or {"run"})
            self._auxfed(block, [command, file])
        elif block.language == "sh":
            for line, words in commands_in(block.code):
                self._shell(block, line, words)

    def _python(self, block):
        file = self._folder / f"block_{self._count}.py"
        file.write_text(block.code)
        with self._own_modules():
            sys.path.insert(0, str(Path.cwd()))
            self._names = runpy.run_path(str(file), self._names, run_name="__main__")

    def _shell(self, block, line, words):
        if words[0] not in ("auxfed", "cd") or any(not word.strip("();<>|&") for word in words):
            subprocess.run(["bash", "-e", "-o", "pipefail", "-c", line], check=True)
            return
        expanded = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True)
        program, *arguments = expanded.split("\0")[:-1]
        if program == "cd":
            self._monkeypatch.chdir(*arguments)
        else:
            self._auxfed(block, arguments)

    def _auxfed(self, block, arguments):
        with self._own_modules():
            status, output = self._cli(*arguments)
        assert status == 0, f"{block.place}: auxfed {shlex.join(arguments)}\n{output}"

    @contextmanager
    def _own_modules(self):
        """Forgets the reader's modules afterwards, as a process of its own would."""
        path = sys.path.copy()
        try:
            yield
        finally:
            sys.path[:] = path
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(
                    f"{self._folder}"
                ):
                    del sys.modules[name]
