"""`fk.Table`: raw frames and records, turned into one array of floats.

- `table`: the public class, and what it learns.
- `rows`: frames and records, read as columns of `Cells` (`cells`).
- `numbers`, `categories`, `dates`: the three kinds of input column. `number_text` and `date_text` read them from text.
- `kinds`: which kind a column is. `target`: the column to predict.
- `misread`: signs of a file that was read wrongly. `suspects`: identifiers, and columns that give the target away.
"""
