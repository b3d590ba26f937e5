#define _GNU_SOURCE
#include "tf_api.h"

#include <dlfcn.h>
#include <string.h>

bool tf_api_load(tf_api *api)
{
    /* TensorFlow 2.16 loads this library locally, so plain undefined symbols would not resolve. */
    void *library = dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD);
    if (!library) return false;

    void *symbol;
#define TF_RESOLVE(result, name, parameters)                                                       \
    if (!(symbol = dlsym(library, "TF_" #name))) return false;                                     \
    memcpy(&api->name, &symbol, sizeof symbol);
    TF_FUNCTIONS(TF_RESOLVE)
    return true;
}
