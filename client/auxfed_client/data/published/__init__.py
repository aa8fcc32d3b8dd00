"""Readers of the formats in which papers and other frameworks publish partitions.

`partition.path` names a file of the source's training rows, which are numbered from 0 before any
are dropped or held out. The file sets the number of clients. It either lists each client's rows, or
gives each row's client:

- JSON, a pickle or a `.pt` file holds a list of lists or an object by name, in which
  `{"start": 0, "end": 50}` is the rows 0 to 49. Or it holds a list of ids, or a table as records or
  as columns.
- NumPy's forms are an `.npz` with an array for each client, a matrix or a dictionary in `.npy`, a
  folder with a `.npy` for each client, and a vector of ids in `.npy`.
- Text, CSV and Parquet have a line for each client, an id on each line, or a table.

A row that is out of range, or listed twice for one client, is an error that names it. Rows that
nobody holds, or whose client is blank or −1, are the first to be held out, and the rest of them are
left out with a warning. Clients may share rows. A shared row that is held out leaves all of them,
and is scored for the last. Privacy and k-means core sets are then refused, since they assume that
an example has one client.

A pickle may hold lists, sets, dictionaries and NumPy arrays, and nothing that it names is run. For
any other object, the error gives a line that converts the file.

**Tables** may have these columns, and any other is refused:

- `client`, which may also be called `client_id`, `partition_id`, `site`, `center`, `user` and the
  like.
- `index`, the row's number. Without it, the table needs a line for each training row, in the data's
  order.
- A column that says `train`, `validation` (`val`) or `test`, or a flag such as `is_test`.
- `label`, which is checked against the data's labels and so reveals a table in another order.
- `note`, and ids beside `index`, which are passed over.

Examples can't be named by ids alone, since the data's examples have only row numbers. If the data
is a table with the same ids, this adds the numbers:

    table["index"] = pandas.Index(data["Subject_ID"]).get_indexer(table["Subject_ID"])

**Test and validation rows** are never trained on. All of these forms are read:

    {"north": {"train": [0, 1], "test": [2]}, "south": {"train": [3], "test": [4]}}
    {"train": {"north": [0, 1], "south": [3]}, "test": {"north": [2], "south": [4]}}
    {"north": [0, 1], "north_test": [2], "south": [3], "south_test": [4]}
    {"north": [0, 1], "south": [3], "test": [2, 4]}

In the first three, each client is scored on its own test rows. If the source has a test set, that
still scores the global model, and the test rows may number that set instead if they list all of it.
A row in two splits is an error, and so is an unknown key. For a client that really is called
`test`, write `[{"client": "test", "rows": [0, 1]}]`.

**Other frameworks' files** are read as they are:

- FedML's `net_dataidx_map.txt`.
- NIID-Bench's `net_dataidx_map` and FedLab's `client_dict`, as a pickle or `.npy`.
- NVIDIA FLARE's folder of `site-N.npy`, or its JSON split with `data_index`.
- FedScale's `client_data_mapping/train.csv`, for data in the same order.
- FL-bench's `partition.pkl`. Its numbers run on through the source's test set, so both sets are
  divided anew. If they aren't arrays in memory, join them yourself.
- The tables of FeTS and FLamby, once a column `index` is added. FLamby's `train_0` is a split and a
  client.
- The `partition_id_to_indices` of a flwr-datasets partitioner, as JSON. Make the `FederatedDataset`
  with `shuffle=False`, or the indices will number shuffled rows.

PFLlib and FederatedScope give each client's examples and no file of indices, so pass those as a
dataset for each client.
"""
