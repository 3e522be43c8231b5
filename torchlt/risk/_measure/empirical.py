"""A model's mean loss on some data."""

import torch
from torch import Tensor

from torchlt._core.progress import progress_bar
from torchlt._core.random import preserved_state
from torchlt._core.ranks import Group, collective
from torchlt._core.results import Estimate, RunningMean
from torchlt._data.batches import Data, Held, batches, require_examples
from torchlt._data.loaders import Rows, is_indexed, unwrapped
from torchlt._data.shards import Shards
from torchlt._data.transfer import sent
from torchlt._evaluation.late_checks import LateChecks
from torchlt._evaluation.predictors import Feed, Model, evaluating
from torchlt._evaluation.recurrent import differentiable_in_eval
from torchlt._evaluation.scorer import Loss, Scorer
from torchlt.risk._measure.streamed_sum import StreamedSum


@collective
def empirical_risk(
    model: Model, data: Data, loss: Loss, *, batch_size: int | None = None, group: Group = None, progress: bool = True
) -> Estimate:
    """The mean loss over the examples in ``data``, in eval mode, with its standard error.

    The value is float64 and differentiable, and memory does not grow with the data. If you need no
    gradient, ``torch.no_grad()`` saves the time to compute it. With a ``group``, each rank passes its shard and gets
    the mean over all shards, whose gradient is that rank's part of the whole.

    >>> from torchlt.losses import MSELoss
    >>> empirical_risk(lambda x: 2 * x, ([1.0, 2.0, 3.0], [2.0, 4.0, 9.0]), MSELoss())
    Estimate(3 ± 3, n=3)
    """
    data = data if group is None else unwrapped(data)
    checks = LateChecks()
    feed, scorer, shards = Feed(model), Scorer(loss, checks), Shards(data, group)
    mean, total, held = RunningMean(), StreamedSum(), Held()
    if group is not None and is_indexed(data):
        data = Rows(data, refuse_repeats=False, record=False).loader

    def score(prediction: Tensor, y: Tensor) -> None:
        scorer.check_target(y)
        values, masses = scorer.per_example(prediction, sent(y, prediction.device, data))
        total.add(values.sum(dtype=torch.float64))
        mean.add(values, masses)

    def read() -> RunningMean:
        # A DataLoader draws a seed from the global generator even when it does not shuffle.
        with (
            preserved_state(feed.device or torch.device("cpu")),
            evaluating(model),
            differentiable_in_eval(feed),
            checks,
            progress_bar(None, "example", progress) as bar,
        ):
            for x, y in batches(data, batch_size):
                shards.note(x, y)
                total.make_room(4 * x.numel())
                batch = (feed.predict(sent(x, feed.device, data)), y)
                for joined in [batch] if torch.is_grad_enabled() or scorer.sees_batches else held.add(*batch):
                    score(*joined)
                bar.update(len(x))
            for joined in held.release():
                score(*joined)
        return mean if group is None else mean.to(torch.device("cpu"))

    whole, *others = shards.gather(read)
    for other in others:
        whole.include(other)
    require_examples(whole.n)
    own, estimate = total.total(), whole.estimate()
    if group is None:
        return Estimate(own / whole.mass, estimate.stderr, whole.n)
    if torch.is_grad_enabled() and isinstance(model, torch.nn.Module):  # an empty shard has a gradient too, of 0
        own = own + sum(weight.flatten()[:0].sum() for weight in model.parameters())
    value = estimate.value + (own - own.detach()).nan_to_num(0.0) / whole.mass
    return Estimate(value, estimate.stderr.to(value.device), whole.n)
