"""The release, as records, certificates and a cluster's workers name it."""

VERSION = "0.5.0"
