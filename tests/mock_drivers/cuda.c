/* Five GPUs of different generations, so that choosing between them can be tested on a machine with none. */
#include <cuda.h>

#include "record.h"

static _Thread_local CUcontext current;
int driver_version = 12080;

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = driver_version, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "mock failure", CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = current, current = NULL, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return *context = (CUcontext)(0x3300000000 + device), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  static const int capabilities[][2] = {{6, 1}, {9, 0}, {8, 9}, {12, 0}, {7, 5}};
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 10, CUDA_SUCCESS;
  if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    return *value = (device == 1 ? 227 : 99) << 10, CUDA_SUCCESS;
  *value = capabilities[device][attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR];
  return CUDA_SUCCESS;
}

/* Its linker takes any PTX that has a kernel, and makes the same few bytes of all. */
static char *error_log;
int open_linkers;

CUresult cuLinkCreate(unsigned count, CUjit_option *options, void **values, CUlinkState *state) {
  if (!current || count != 3 || options[0] != CU_JIT_ERROR_LOG_BUFFER ||
      options[1] != CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES || options[2] != CU_JIT_GENERATE_LINE_INFO || !values[2])
    return CUDA_ERROR_INVALID_VALUE;
  return error_log = values[0], *state = (CUlinkState)0x5500000055, open_linkers++, CUDA_SUCCESS;
}

CUresult cuLinkAddData(CUlinkState state, CUjitInputType type, void *data, size_t size, const char *name,
                       unsigned count, CUjit_option *options, void **values) {
  if (state != (CUlinkState)0x5500000055 || type != CU_JIT_INPUT_PTX || size != strlen(data) + 1 || count)
    return CUDA_ERROR_INVALID_VALUE;
  return strstr(data, ".entry") ? CUDA_SUCCESS : (strcpy(error_log, "no kernel"), CUDA_ERROR_INVALID_PTX);
}

CUresult cuLinkComplete(CUlinkState state, void **binary, size_t *size) {
  return *binary = "\177ELF\0linked", *size = 11, CUDA_SUCCESS;
}

CUresult cuLinkDestroy(CUlinkState state) { return open_linkers--, CUDA_SUCCESS; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)current;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return strcpy(seen.symbol, name), *function = (CUfunction)module, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared) {
  if ((CUcontext)function != current) return CUDA_ERROR_INVALID_CONTEXT;
  return *blocks = blocks_that_fit(threads, shared), CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((size_t)map % 64 || !current) return CUDA_ERROR_INVALID_VALUE;
  if (type != CU_TENSOR_MAP_DATA_TYPE_UINT8 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE || steps[rank - 1] != 1)
    return CUDA_ERROR_INVALID_VALUE;
  cuuint64_t facts[] = {rank, sizes[0], sizes[1], strides[0], box[0], box[1], swizzle == CU_TENSOR_MAP_SWIZZLE_128B};
  memcpy(map->opaque + 1, facts, sizeof facts);
  return map->opaque[0] = (cuuint64_t)address, seen.encodings++, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  unsigned sizes[] = {config->gridDimX,  config->gridDimY,  config->gridDimZ,      config->blockDimX,
                      config->blockDimY, config->blockDimZ, config->sharedMemBytes};
  if ((CUcontext)function != current) return CUDA_ERROR_INVALID_CONTEXT;
  if (!parameters == !extra || config->gridDimX == 13131) return CUDA_ERROR_INVALID_VALUE;
  memcpy(&seen, sizes, sizeof sizes);
  seen.stream = config->hStream, seen.context = current;
  seen.dependent = config->numAttrs == 1 &&
                   config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                   config->attrs->value.programmaticStreamSerializationAllowed == 1;
  seen.cooperative = config->numAttrs == 1 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE &&
                     config->attrs->value.cooperative == 1;
  if ((seen.listing = parameters)) return seen.launches++, CUDA_SUCCESS;
  return note_parameters(extra, CU_LAUNCH_PARAM_BUFFER_POINTER, CU_LAUNCH_PARAM_BUFFER_SIZE, CU_LAUNCH_PARAM_END);
}
