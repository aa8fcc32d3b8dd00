"""Runs a Flower app as it is, on auxfed's workers and in a run folder."""

import os

# Flower and Flower Datasets read these as they are imported, in whichever process.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
