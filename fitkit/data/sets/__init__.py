"""Sets of different sizes in one piece of data, such as the interior and the boundary points of a PINN.

They are a `Dataset`, or a stream's batch, whose arrays differ in their number of rows. Only an objective takes them.

- `sizes`: which differences in size are sets, and which are mistakes.
- `named`: reading a user's dict of sets as one `Dataset`. The rows of each step are chosen in `feeds/sets.py`.
"""
