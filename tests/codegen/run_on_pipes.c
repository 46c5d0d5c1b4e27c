/* Runs an exported model. It reads the shape and data of each input, and writes each output. */
#include <stdio.h>
#include <stdlib.h>

#include "kiln_model.h"

static size_t bytes(const kiln_model_port *port, const kiln_model_tensor *tensor) {
    size_t count = port->element_bytes;
    for (int axis = 0; axis < port->rank; axis++) count *= tensor->shape[axis];
    return count;
}

int main(void) {
    kiln_model_tensor inputs[kiln_model_INPUTS], outputs[kiln_model_OUTPUTS];
    for (int i = 0; i < kiln_model_INPUTS; i++) {
        const kiln_model_port *port = &kiln_model_ports[i];
        if (fread(inputs[i].shape, sizeof(int64_t), port->rank, stdin) != (size_t)port->rank)
            return 2;
        size_t size = bytes(port, &inputs[i]);
        inputs[i].data = malloc(size);
        if (fread(inputs[i].data, 1, size, stdin) != size) return 2;
    }
    kiln_model *model = kiln_model_open("kiln_model.weights", 2);
    if (!model || kiln_model_run(model, inputs, outputs)) {
        fputs(kiln_model_error(), stderr);
        return 1;
    }
    for (int i = 0; i < kiln_model_OUTPUTS; i++) {
        size_t size = bytes(&kiln_model_ports[kiln_model_INPUTS + i], &outputs[i]);
        fwrite(outputs[i].data, 1, size, stdout);
    }
    return 0;
}
