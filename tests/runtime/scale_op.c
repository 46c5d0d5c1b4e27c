/* my::Scale multiplies by its attribute `by`, and also gives the number of elements. */
#include <string.h>

#include "onnxkiln_op.h"

static const char *scale(const onnxkiln_call *call) {
    const onnxkiln_tensor *x = &call->inputs[0];
    if (x->type != 1) return "Scale takes floats";
    float by = 1;
    for (int64_t i = 0; i < call->attribute_count; i++)
        if (!strcmp(call->attributes[i].name, "by")) by = *(const float *)call->attributes[i].data;
    float *y = call->result(0, x->shape);
    int64_t *count = call->result(1, NULL);
    if (!y || !count) return "out of memory";
    *count = 1;
    for (int64_t axis = 0; axis < x->rank; axis++) *count *= x->shape[axis];
    for (int64_t i = 0; i < *count; i++) y[i] = by * ((const float *)x->data)[i];
    return NULL;
}

static const onnxkiln_result results[] = {{.like_input = 0}, {.like_input = -1, .type = 7, .rank = 0}};
static const onnxkiln_op operators[] = {{"my", "Scale", 2, results, scale}, {0}};

const onnxkiln_op *onnxkiln_custom_ops(int64_t version) {
    return version == ONNXKILN_OP_VERSION ? operators : NULL;
}
