"""What can happen to a message between a client and the coordinator.

To add a compressor, a rule or an attack, write its class in the file of its kind, and add its line
here. The classes are named by text so that reading an experiment needs no torch.
"""

COMPRESSORS = {
    "topk": "TopK",
    "block_topk": "BlockTopK",
    "randk": "RandK",
    "quantize": "Quantize",
    "qsgd": "QSGD",
    "eden": "EDEN",
    "sign": "Sign",
}

RULES = {
    "mean": "Mean",
    "median": "Median",
    "trimmed_mean": "TrimmedMean",
    "krum": "Krum",
    "multi_krum": "MultiKrum",
    "geometric_median": "GeometricMedian",
    "centered_clip": "CenteredClip",
}

ATTACKS = {
    "sign_flip": "SignFlip",
    "label_flip": "LabelFlip",
    "alie": "ALIE",
    "ipm": "IPM",
    "mimic": "Mimic",
    "backdoor": "Backdoor",
}
