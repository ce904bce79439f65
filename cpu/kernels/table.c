#include "cpu/kernels/lanes.h"

const kernels FOR_LEVEL(kernels) = {
    .name = LEVEL_NAME,
    .panel_rows = PANEL_ROWS,
    .widen = FOR_LEVEL(widen_panel),
    .multiply = FOR_LEVEL(multiply_panel),
    .attend = FOR_LEVEL(attend_group),
    .attend_latent = FOR_LEVEL(attend_latent),
    .delta_rule = FOR_LEVEL(delta_rule),
    .finish_logits = FOR_LEVEL(finish_logits),
    .sum_exponentials = FOR_LEVEL(sum_exponentials),
};
