"""The tools that generate the manual's reference and build its site. They aren't installed."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
