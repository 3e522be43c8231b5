"""Tables are read by name, dates as days and categories as indicators."""

import datetime
import io
import pickle
from zoneinfo import ZoneInfo

import numpy as np
import pandas
import polars
import pytest
import torch
from gpytorch import kernels as K
from torch.testing import assert_close

from torchlt.gp import GPClassification, GPRegression
from torchlt.gp.internal import Columns

MOMENTS = [datetime.datetime(2021, 3, 27, 6), datetime.datetime(2021, 3, 29), datetime.datetime(2022, 3, 27, 18)]
DAYS = [[0.25], [2.0], [365.75]]
LIBRARIES = {
    "pandas": pandas.DataFrame,
    "polars": polars.DataFrame,
    "pyarrow": lambda columns: pytest.importorskip("pyarrow").table(columns),
}
MIXED = {"when": MOMENTS, "size": [1.5, 2.5, 0.1], "town": ["c", "a", "b"], "open": ["yes", "no", "yes"]}


@pytest.fixture(params=LIBRARIES)
def frame(request):
    return LIBRARIES[request.param]


def encoded(x, kernel=None, new=None):
    return Columns.of(x, kernel).read(x if new is None else new).tolist()


def test_any_library_any_order_and_extra_columns(frame):
    columns = Columns.of(pandas.DataFrame(MIXED))
    shuffled = frame({"target": [None, 1, 2]} | dict(reversed(MIXED.items())))
    assert columns.names == ["when", "size", "town=a", "town=b", "town=c", "open"]
    assert Columns.of(frame(MIXED)) == columns
    assert columns.read(shuffled).tolist() == [
        [0.25, 1.5, 0, 0, 1, 1],
        [2, 2.5, 1, 0, 0, 0],
        [365.75, 0.1, 0, 1, 0, 1],
    ]
    with pytest.raises(ValueError, match=r"lacks the columns \['town'\]"):
        columns.read(frame({name: values for name, values in MIXED.items() if name != "town"}))


@pytest.mark.parametrize("name", MIXED)
def test_missing_values_are_refused_by_row(frame, name):
    with pytest.raises(ValueError, match=f"column '{name}' of x has a missing value .* in row 1"):
        Columns.of(frame(MIXED | {name: [MIXED[name][0], None, MIXED[name][2]]}))


@pytest.mark.parametrize("names", [[0, 1, 2], [("a", 1), ("a", 2), ("b", 1)], ["a", 7, MOMENTS[0]], ["a", "a", "b"]])
def test_odd_names(names):
    table = pandas.DataFrame([[1.0, 2.0, 3.0]], columns=pandas.Index(names))
    assert encoded(table, new=table.iloc[:, [2, 0, 1]]) == [[1, 2, 3]]
    with pytest.raises(ValueError, match="name of its own"):
        encoded(table, new=table.iloc[:, [2, 0, 1, 0]])


def test_series_and_arrays():
    columns = Columns.of(pandas.Series([1.0, 2.0], name="a"))
    for new in ([3.0], pandas.Series([3]), polars.Series("a", [3]), pandas.DataFrame({"b": [0], "a": [3]})):
        assert columns.read(new).tolist() == [[3]]
    with pytest.raises(ValueError, match="lacks"):
        columns.read(pandas.Series([3.0], name="b"))
    with pytest.raises(ValueError, match=r"\(\.\.\., n, 1\)"):
        columns.read(np.ones((2, 2)))
    batch = torch.ones(4, 2, 1, requires_grad=True)
    assert columns.read(batch) is batch
    assert all(Columns.of(plain) is None for plain in ([1.0], [[1, 2]], np.ones((2, 2), object), batch))


DATES = {
    **{unit: np.array(MOMENTS, f"datetime64[{unit}]") for unit in ("h", "s", "us", "ns")},
    "column": np.array(MOMENTS, "datetime64[ms]")[:, None],
    "rows": list(np.array(MOMENTS, "datetime64[ns]")[:, None]),
    "datetimes": MOMENTS,
    "scalars": list(np.array(MOMENTS, "datetime64[ns]")),
    "timestamps": list(pandas.DatetimeIndex(MOMENTS)),
    "index": pandas.DatetimeIndex(MOMENTS),
    "periods": pandas.PeriodIndex(MOMENTS, freq="h"),
    "list of periods": list(pandas.PeriodIndex(MOMENTS, freq="h")),
    "polars": polars.Series(MOMENTS).dt.cast_time_unit("ms"),
}


@pytest.mark.parametrize("dates", DATES.values(), ids=DATES)
def test_dates_are_days_in_any_form(dates):
    assert encoded(dates) == encoded(MOMENTS, new=dates) == DAYS


def test_dates_far_apart_and_close_together():
    far = [datetime.date(1, 1, 1), datetime.date(9999, 1, 1)]
    origin = MOMENTS[0].date()
    assert encoded(DATES["ns"], new=far) == [[(date - origin).days] for date in far]
    assert encoded(np.array(["2020-01", "2020-03"], "datetime64[M]")) == [[0], [60]]
    close = pandas.Timestamp("2025-06-01 23:00") + pandas.to_timedelta([0, 1], "ns")
    for dates in (close, list(close)):
        assert np.diff(np.ravel(encoded(dates))) * 86400e9 == pytest.approx(1, rel=0.01)


def test_time_zones_are_instants(frame):
    universal = [moment.replace(tzinfo=datetime.UTC) for moment in MOMENTS]
    paris = [moment.astimezone(ZoneInfo("Europe/Paris")) for moment in universal]  # across a change of the clocks
    assert encoded(frame({"t": paris})) == encoded(frame({"t": universal}), new=paris) == DAYS
    with pytest.raises(ValueError, match="time zone"):
        encoded(frame({"t": paris}), new=MOMENTS)


def test_durations(frame):
    spans = [datetime.timedelta(hours=-6), datetime.timedelta(days=400)]
    assert encoded(frame({"t": spans})) == encoded(spans) == [[-0.25], [400]]


@pytest.mark.parametrize(
    ("x", "new", "error", "message"),
    [
        (np.array(["2020-01-01", "NaT"], "datetime64[D]"), None, ValueError, "NaT.*row 1"),
        ([MOMENTS[0], pandas.NaT], None, ValueError, "NaT.*row 1"),
        ([MOMENTS[0], 2.0], None, TypeError, "one kind.*row 1"),
        (np.array([1, 2], "timedelta64[M]"), None, TypeError, "months"),
        (MOMENTS, ["2021-01-01"], TypeError, "model has dates"),
        (pandas.Series([1.0]), MOMENTS, TypeError, "holds dates"),
        (["a", "b"], ["a", "z"], ValueError, "'z' in row 1.*declares"),
        (pandas.Categorical([1, 20]), [20], ValueError, "pass a frame"),
        ([f"id{i}" for i in range(5000)], None, ValueError, "5,000 levels"),
    ],
)
def test_refusals(x, new, error, message):
    with pytest.raises(error, match=message):
        encoded(x, new=new)


def test_levels_are_matched_by_value():
    x = pandas.DataFrame({"c": pandas.Categorical([1, 20, 3], categories=[1, 20, 3])})
    for new in (pandas.Categorical([3, 20], categories=[99, 20, 3]), [3, 20], [3.0, 20.0]):
        assert encoded(x, new=pandas.DataFrame({"c": new})) == [[0, 0, 1], [0, 1, 0]]
    declared = polars.Series(["b"], dtype=polars.Enum(["c", "b", "a"]))
    assert encoded(declared, new=["a"]) == [[0, 0, 1]]
    assert encoded(polars.Series(["z", "y"], dtype=polars.Categorical)) == [[1], [0]]


def test_arrow_dictionaries_are_categories():
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"c": pyarrow.array([1, 20, 3]).dictionary_encode()})
    assert (
        encoded(table) == encoded(table.to_pandas(types_mapper=pandas.ArrowDtype)) == [[1, 0, 0], [0, 0, 1], [0, 1, 0]]
    )


SITES = pandas.DataFrame({"a": [0.5, 0.25, 0.75], "site": ["r", "p", "q"], "b": [7.0, 8.0, 9.0]})


class ByPosition(K.Kernel):
    def forward(self, first, second, **options):
        return first[..., 2:] @ second[..., 2:].mT


@pytest.mark.parametrize(
    ("make_kernel", "first_row"),
    [
        (lambda: K.ScaleKernel(K.RBFKernel()), [0.5, 0, 0, 1, 7]),
        (lambda: K.RBFKernel(ard_num_dims=5), [0.5, 0, 0, 1, 7]),
        (lambda: K.RBFKernel() + K.LinearKernel(active_dims=[0]), [0.5, 0, 0, 1, 7]),
        (lambda: K.ScaleKernel(K.RBFKernel(active_dims=[2])), [0.5, 2, 7]),
        (lambda: K.RBFKernel(active_dims=[0, 2]) * K.ScaleKernel(K.IndexKernel(3, active_dims=[1])), [0.5, 2, 7]),
        (lambda: K.RBFKernel(ard_num_dims=3), None),
        (lambda: K.RBFKernel(active_dims=[1]), None),
        (lambda: K.RBFKernel(active_dims=[4]), None),
        (lambda: K.RBFKernel() + K.LinearKernel(active_dims=[2]), None),
        (lambda: K.RBFKernel() * K.IndexKernel(3, active_dims=[1]), None),
        (lambda: K.IndexKernel(2, active_dims=[1]), None),
        (ByPosition, None),
    ],
)
def test_a_kernel_keeps_the_columns_that_it_names(make_kernel, first_row):
    if first_row is not None:
        assert encoded(SITES, make_kernel())[0] == first_row
        return
    with pytest.raises(ValueError, match="IndexKernel"):
        encoded(SITES, make_kernel())


def test_state_is_plain():
    table = pandas.DataFrame(MIXED | {"bin": pandas.cut([1, 5, 9], 3), np.int64(4): pandas.Categorical([1, 20, 3])})
    columns, file = Columns.of(table), io.BytesIO()
    torch.save(columns.to_state(), file)
    file.seek(0)
    assert Columns.from_state(torch.load(file, weights_only=True)).read(table).equal(columns.read(table))


def test_a_model_of_a_frame_is_that_of_its_encoding(device):
    table = pandas.DataFrame(MIXED)
    by_hand = torch.tensor([[0.25, 1.5, 0, 0, 1, 1], [2, 2.5, 1, 0, 0, 0], [365.75, 0.1, 0, 1, 0, 1]], dtype=float)
    model, expected = GPRegression(table, [1.0, 3.0, 2.0]).to(device), GPRegression(by_hand, [1.0, 3.0, 2.0])
    loaded = GPRegression(torch.eye(6), torch.arange(6.0))
    loaded.load_state_dict(model.state_dict())
    for each in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert_close(each.predict(table.iloc[::-1, ::-1]).mean.cpu(), expected.predict(by_hand.flip(0)).mean)


def test_targets_are_matched_by_name():
    targets = pandas.DataFrame({"u": [1.0, 2.0, 4.0], "v": [30.0, 10.0, 20.0]})
    model = GPRegression([0.0, 1.0, 2.0], targets)
    assert_close(model.log_evidence(y=targets[["v", "u"]]), model.log_evidence())
    assert model.add_observations([3.0], pandas.DataFrame({"v": [50.0], "u": [5.0]})).y[-1].tolist() == [5, 50]
    assert Columns.of_targets(targets["u"]).read(targets["v"]).tolist() == [[30], [10], [20]]
    with pytest.raises(TypeError, match="real numbers"):
        Columns.of_targets(pandas.Series(pandas.Categorical([1, 2])))


@pytest.mark.parametrize(
    "labels",
    [
        np.ma.array([0, 1, 7, 1], mask=[0, 0, 1, 0]),
        np.ma.array(["a", "b", "c", "a"], mask=[0, 0, 1, 0]),
        [0, 1, np.ma.masked, 1],
        ["a", "b", pandas.NA, "a"],
        pandas.Series([0, 1, None, 1], dtype="Int64"),
        pandas.Series([True, False, None, True], dtype="boolean"),
        pandas.Categorical([1, 20, None, 1]),
        pandas.DataFrame({"y": ["a", "b", None, "a"]}),
        polars.Series([True, False, None, True]),
        polars.Series(["a", "b", None, "a"]),
        polars.Series(["a", "b", None, "a"], dtype=polars.Categorical),
        polars.DataFrame({"y": ["a", "b", None, "a"]}),
    ],
)
def test_missing_labels_are_no_class(labels):
    with pytest.raises(ValueError, match="row 2"):
        GPClassification([0, 1, 2, 3], labels)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.ma.array([0, 1, 1], mask=False), [0, 1]),
        (pandas.Categorical([20, 3, 3], categories=[20, 1, 3]), [3, 20]),
        (pandas.Series([5, 6, 6], dtype="Int64"), [5, 6]),
        (polars.Series(["b", "a", "a"], dtype=polars.Enum(["b", "c", "a"])), ["a", "b"]),
        (polars.DataFrame({"y": ["b", "a", "a"]}), ["a", "b"]),
    ],
)
def test_classes_are_the_labels_that_occur(labels, classes):
    assert GPClassification([0, 1, 2], labels).classes.tolist() == classes
