/* Drives an exported model as a C user would, errors included. */
#include <stdio.h>

#include "kiln_pick.h"

static void run(kiln_pick *model, int32_t divisor, int64_t place, int64_t size) {
    int32_t a[] = {10, 20, 30}, b[] = {5, 4, divisor};
    int64_t places[] = {place, 0};
    kiln_pick_tensor inputs[] = {{a, {3}}, {b, {size}}, {places, {2}}}, picked;
    if (kiln_pick_run(model, inputs, &picked)) {
        puts(kiln_pick_error());
        return;
    }
    printf("%d: %d %d\n", (int)picked.shape[0], ((int32_t *)picked.data)[0], ((int32_t *)picked.data)[1]);
    kiln_pick_release(model, &picked);
}

int main(void) {
    if (!kiln_pick_open("absent", 1)) puts(kiln_pick_error());
    kiln_pick *model = kiln_pick_open("kiln_pick.weights", 2);
    run(model, 3, 2, 3);
    run(model, 0, 2, 3);
    run(model, 3, 9, 3);
    run(model, 3, 2, 2);
    run(model, 3, 1, 3);
    kiln_pick_close(model);
}
