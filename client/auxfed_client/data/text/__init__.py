"""Text for language models: tokenizers, a cache of tokens on disk, and the blocks cut from it.

The files or the subfolders of `data.path` are the clients, and a subfolder is read to any depth.
Names such as `train/` and `test.txt` give the splits, as in any folder. A single file is one
corpus, which `partition` divides. A README or a licence beside the clients is left out. Files may
be compressed, and any line ending is read as a newline.

Each file is a document. A client's documents are joined, with the end token after each, and cut
into blocks with no padding. An example is a block, and its targets are the tokens one place on.
Attention isn't masked between the documents of a block. Without a test set, the last 2% of each
client's blocks are held out, and `data.validation_fraction` takes the blocks before those.

`data.source: huggingface` packs text too, such as JSON lines, if it has a `tokenizer` and either no
label or one that is in `data.args.ignore`. Each row is then a document, blank rows are skipped, and
`data.test_fraction` keeps its usual default.

The tokens are cached in a file under `AUXFED_TOKEN_CACHE`, by default `~/.cache/auxfed/tokens`, and
blocks are read from it as they are needed. Memory therefore doesn't grow with the corpus, except
for 8 bytes a block where `partition` divides it. An edit to the text or the tokenizer makes another
file, and you may delete any of them between runs. On a cluster every node must see that folder,
unless `data.memory_gb` is set to more than the tokens take, in which case they are sent to the
nodes.
"""
