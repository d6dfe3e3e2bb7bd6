import pytest

from lusi_engine.cli import main


@pytest.fixture
def lusi(capsys, tmp_path, monkeypatch):
    """Run the CLI in a temporary directory. Return stdout, or stderr if `status` is non-zero."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        capsys.readouterr()
        actual_status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert actual_status == status, printed.err
        return printed.err if status else printed.out

    return run_command
