"""The gRPC service of a live run, and its client.

The service is `auxfed.control.v1.Coordinator`, which `v1/control.proto` defines, beside the
standard health service. Each stream reads the records at its own pace, so a slow watcher delays
nothing. At most 64 are open at once. While the run lasts they share 500 rounds a second, so many
watchers of a fast run fall behind instead of slowing it, and they get up to a minute to catch up
after it. `auxfed watch` gives up about a minute after the run's host stops answering. Health checks
need no token.
"""
