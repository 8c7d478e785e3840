"""An `fk.Table` inside an ONNX graph, which then has one input for each raw column.

`inputs.py` chooses each input's type, `features.py` computes what `Table.transform` does, and `categories.py` and
`text.py` find a category's number.
"""
