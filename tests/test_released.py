import subprocess
import sys

from support import shared


def test_all_that_a_release_stored_still_opens():
    command = [sys.executable, shared("released/check.py"), shared("released/dff649a")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
