// Stands in for NVIDIA's driver, with four H100s, until a context is asked for.
// Each process prints the card that it asks for, and is then refused.
// None is refused before all have asked, since a launcher would kill the rest.

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { kCards = 4, kMajor = 75, kNoCard = 101, kUnavailable = 46 };

int cuInit(unsigned flags) { return (int)flags; }

int cuDriverGetVersion(int *version) {
  *version = 99000;
  return 0;
}

int cuDeviceGetCount(int *count) {
  *count = kCards;
  return 0;
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return ordinal < kCards ? 0 : kNoCard;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == kMajor ? 9 : 0;
  return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, "H100");
  return 0;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
  *bytes = (size_t)80 << 30;
  return 0;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
  memset(uuid, device, 16);
  return 0;
}

int cuDeviceGetPCIBusId(char *bus, int size, int device) {
  snprintf(bus, size, "none");
  return 0;
}

int cuGetErrorString(int error, const char **reason) {
  *reason = "this driver is a fake";
  return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  dprintf(STDERR_FILENO, "process %d takes card %d\n", getpid(), device);
  const int asked = open("asked", O_WRONLY | O_CREAT | O_APPEND, 0600);
  dprintf(asked, ".");
  for (int tries = 0; tries < 200 && lseek(asked, 0, SEEK_END) < kCards;
       ++tries)
    usleep(50000);
  return kUnavailable;
}
