"""A Gaussian process on a DataFrame of dates. Columns are matched by name, and lengthscales come out in days."""

import numpy as np
import pandas

from torchlt import gp, plot

generator = np.random.default_rng(0)
days = np.sort(generator.choice(700, 120, replace=False))
frame = pandas.DataFrame({"date": pandas.Timestamp("2024-01-01") + pandas.to_timedelta(days, "D")})
frame["sales"] = 5000 + 800 * np.sin(days / 58) + days + generator.normal(0, 150, len(days))

model = gp.GPRegression(frame[["date"]], frame["sales"]).fit()
print(model)

future = pandas.DataFrame({"date": pandas.to_datetime(["2025-12-01", "2026-01-01"])})
future["low"], future["high"] = model.predict(future).interval(0.95, observed=True)
print(future.round({"low": 0, "high": 0}))

plot.gp(model, limits=("2024-01-01", "2026-03-01"), title="Sales by day").figure.savefig("gp.png")
