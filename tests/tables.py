"""Small raw tables, and a way to see what an `fk.Table` makes of rows."""

import io

import numpy as np
import pandas as pd

from fitkit.base.warner import Warner
from fitkit.prepare.tables.table import layout

HOMES_CSV = """\
area,rooms,town,garden,sold,price
1050.5,3,Ely,True,2023-01-31,210.5
80.25,2,Rye,False,2023-03-02,330.0
,4,Ely,True,2023-07-15,250.25
120.0,3,St Ives,False,2023-11-05,410.0
64.5,1,,True,2024-02-01,180.75
95.0,2,Rye,True,,305.0
71.75,5,Ely,False,2024-06-20,199.5
88.0,2,St Ives,True,2024-09-09,287.0
"""


def homes(text=HOMES_CSV, **options):
    return pd.read_csv(io.StringIO(text), **options)


def prepared(table, rows, warner=None):
    return table._prepare(rows, "data", warner or Warner())


def floats_of(table, rows, name, warner=None):
    """The floats that one raw column gives."""
    ((column, start),) = [entry for entry in layout(table) if entry[0].name == name]
    return prepared(table, rows, warner).x[:, start : start + column.width]


def with_target(**columns):
    """A dict of these columns and a target `y` that has nothing to do with them."""
    count = len(next(iter(columns.values())))
    return columns | {"y": np.random.default_rng(7).normal(size=count)}


def shops(count=3000, shop_count=300, seed=0):
    """Sales that depend on a shop, of which there are many, and on a step in the price."""
    generator = np.random.default_rng(seed)
    effects = np.random.default_rng(99).normal(size=shop_count)
    shop = generator.integers(shop_count, size=count)
    price = generator.uniform(5, 50, count)
    sales = 5000 + 1000 * (effects[shop] + (price < 20) + 0.2 * generator.normal(size=count))
    return pd.DataFrame({"shop": [f"shop {number}" for number in shop], "price": price, "sales": sales})
