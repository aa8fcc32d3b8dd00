"""Networks without a single coordinator: graphs of peers, and a hierarchy of edge servers."""
