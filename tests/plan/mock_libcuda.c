// The calls of NVIDIA's driver that the plan makes, for one card. The environment says what it answers.
#include <stdlib.h>
#include <string.h>

static int setting(const char *name) { return atoi(getenv(name)); }

int cuInit(unsigned flags) { return setting("MOCK_STATUS"); }
int cuDriverGetVersion(int *version) { *version = setting("MOCK_CUDA"); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int length, int device) { strncpy(name, "Mock card", length); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)80 << 30; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 75 ? setting("MOCK_CAPABILITY") / 10 : setting("MOCK_CAPABILITY") % 10;
  return 0;
}
