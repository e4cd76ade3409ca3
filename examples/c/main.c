/* Runs an exported model that has one f32 input and one f32 result: ./run input.f32 >output.f32 */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

static int fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    return EXIT_FAILURE;
}

int main(int argc, char **argv) {
    if (argc != 2) return fail("usage: run INPUT.f32 >OUTPUT.f32");
    if (!net_supported()) return fail("this processor lacks instructions that the model was compiled for");

    float *input = malloc(NET_INPUT_0_BYTES), *output = malloc(NET_OUTPUT_0_BYTES);
    void *workspace = malloc(NET_WORKSPACE_BYTES);
    FILE *file = fopen(argv[1], "rb");
    if (!file || !input || fread(input, NET_INPUT_0_BYTES, 1, file) != 1) return fail("cannot read the input");
    fclose(file);

    if (net(input, output, workspace) != 0) return fail("the model could not run; net.h lists the reasons");
    if (fwrite(output, NET_OUTPUT_0_BYTES, 1, stdout) != 1) return fail("cannot write the result");

    free(input);
    free(output);
    free(workspace);
    return EXIT_SUCCESS;
}
