"""The conformance cases of convolutions, pools, the norms of images, and recurrences."""

import torch
import torch.nn.functional as nn

from cases import case

IMAGE = (2, 8, 7, 6)


def convolution(name, function, *shapes, kernel="convolution", **options):
    case(name, lambda *tensors: function(*tensors, **options), *shapes, kernel=kernel)


def transposed(name, function, *shapes, **options):
    convolution(name, function, *shapes, kernel="transposed_convolution", **options)


convolution("conv1d", nn.conv1d, (3, 5, 17), (6, 5, 5), (6,), padding=2)
convolution("conv2d", nn.conv2d, (3, 16, 12, 11), (24, 16, 3, 3), padding=1)
convolution("conv2d_stem", nn.conv2d, (2, 3, 16, 15), (8, 3, 7, 7), stride=2, padding=3)
convolution(
    "conv2d_grouped", nn.conv2d, IMAGE, (6, 4, 3, 2), groups=2, dilation=(2, 1), stride=(1, 2)
)
convolution("conv2d_depthwise", nn.conv2d, IMAGE, (8, 1, 3, 3), (8,), groups=8, padding=1)
convolution("conv2d_uneven_padding", nn.conv2d, IMAGE, (1, 8, 2, 4), padding="same")
convolution("conv3d", nn.conv3d, (2, 3, 5, 4, 6), (4, 3, 2, 3, 3), stride=(1, 1, 2), padding=1)
transposed(
    "transposed_conv2d",
    *(nn.conv_transpose2d, IMAGE, (8, 3, 3, 3), (6,)),
    **{"stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
)
transposed(
    "transposed_conv1d_beyond_its_windows",
    *(nn.conv_transpose1d, (2, 4, 9), (4, 5, 3), (5,)),
    **{"dilation": 3, "padding": 1, "output_padding": 2},
)
convolution("conv2d_then_pool", lambda x, w: nn.avg_pool2d(nn.conv2d(x, w), 2), IMAGE, (8, 8, 1, 1))


def pool(name, function, shape, *window, **options):
    case(name, lambda x: function(x, *window, **options), shape, kernel="pool", smooth=False)


pool("max_pool2d", nn.max_pool2d, IMAGE, 3, stride=2, padding=1)
pool("max_pool1d_dilated", nn.max_pool1d, (2, 3, 14), 3, stride=2, dilation=2, ceil_mode=True)
pool("max_pool3d_large", nn.max_pool3d, (1, 2, 6, 7, 8), (5, 6, 5), stride=1)
pool("max_pool3d_halving", nn.max_pool3d, (2, 8, 5, 6, 7), (3, 2, 4), stride=2, padding=(1, 0, 2))
pool("max_pool2d_with_gaps", nn.max_pool2d, IMAGE, (1, 2), stride=(2, 3), dilation=(1, 2))
pool("avg_pool2d", nn.avg_pool2d, IMAGE, 3, stride=2, padding=1, ceil_mode=True)
pool("avg_pool1d_inside", nn.avg_pool1d, (2, 3, 9), 4, stride=3, padding=2, count_include_pad=False)
case("global_avg_pool", lambda x: nn.adaptive_avg_pool2d(x, 1), IMAGE)

case(
    "batch_norm",
    lambda x, scale, shift: nn.batch_norm(x + 5, None, None, scale, shift, training=True),
    *(IMAGE, (8,), (8,)),
)
case(
    "batch_norm_in_evaluation",
    lambda x, scale, shift, mean, variance: nn.batch_norm(x, mean, variance, scale, shift),
    *((5, 3), (3,), (3,), torch.tensor([-1.0, 0.5, 2.0]), torch.tensor([0.3, 1.0, 4.0])),
)
case("group_norm", lambda x, scale, shift: nn.group_norm(x, 2, scale, shift), IMAGE, (8,), (8,))
case("instance_norm", lambda x, w, b: nn.instance_norm(x, weight=w, bias=b), IMAGE, (8,), (8,))


def recurrence(name, function, gates, features, units, directions, steps=6, batch=3):
    """Its result holds the output and the last states, so that all of them get a gradient."""
    states = 2 if function is torch.lstm else 1
    rows = gates * units

    def layer(x, *tensors):
        first = tensors[:states] if states > 1 else tensors[0]
        weights = [weight / (features + units) ** 0.5 for weight in tensors[states:]]
        results = function(x, first, weights, True, 1, 0.0, False, directions == 2, False)
        return torch.cat([result.flatten() for result in results])

    case(
        name,
        layer,
        (steps, batch, features),
        *[(directions, batch, units)] * states,
        *[(rows, features), (rows, units), (rows,), (rows,)] * directions,
        kernel="recurrence",
    )


recurrence("lstm", torch.lstm, 4, features=5, units=7, directions=1)
recurrence("lstm_both_ways", torch.lstm, 4, features=24, units=16, directions=2)
recurrence("gru_both_ways", torch.gru, 3, features=5, units=6, directions=2)
recurrence("rnn_one_step", torch.rnn_tanh, 1, features=8, units=8, directions=1, steps=1, batch=1)
