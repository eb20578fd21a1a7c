import subprocess
import sys
from pathlib import Path


def test_learners_on_a_simulated_accelerator():
    cases = Path(__file__).with_name("accelerator_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(cases)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
