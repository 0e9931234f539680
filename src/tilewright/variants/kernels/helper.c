// Builds OpenCL programs with a phone's own driver, for a checker at the other end of `adb shell`.
//
// It writes a greeting and a reply that names the device. Then a request is two texts, the options and the source,
// and its reply has the build's status and log. A text is its length and its bytes; a reply is a status and a text.
// Numbers are 32 bits, least byte first. The NDK has no OpenCL headers or library, so the driver is loaded by name.

#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __LP64__
#define LIB "lib64"
#else
#define LIB "lib"
#endif

enum { DEVICE_TYPE_GPU = 4, DEVICE_NAME = 0x102B, DRIVER_VERSION = 0x102D, PROGRAM_BUILD_LOG = 0x1183 };

static const char *const drivers[] = {
    "libOpenCL.so", "/vendor/" LIB "/libOpenCL.so", "/system/" LIB "/libOpenCL.so", "libOpenCL-pixel.so",
    "/vendor/" LIB "/egl/libGLES_mali.so", "/vendor/" LIB "/libPVROCL.so", "libOpenCL.so.1",
};

static int32_t (*GetPlatformIDs)(uint32_t, void **, uint32_t *);
static int32_t (*GetDeviceIDs)(void *, uint64_t, uint32_t, void **, uint32_t *);
static int32_t (*GetDeviceInfo)(void *, uint32_t, size_t, void *, size_t *);
static void *(*CreateContext)(const intptr_t *, uint32_t, void **, void *, void *, int32_t *);
static void *(*CreateProgramWithSource)(void *, uint32_t, const char **, const size_t *, int32_t *);
static int32_t (*BuildProgram)(void *, uint32_t, void **, const char *, void *, void *);
static int32_t (*GetProgramBuildInfo)(void *, void *, uint32_t, size_t, void *, size_t *);
static int32_t (*ReleaseProgram)(void *);

static FILE *replies;

static void reply(int32_t status, const char *text) {
    const uint32_t head[] = {(uint32_t)status, (uint32_t)strlen(text)};
    fwrite(head, sizeof head, 1, replies);
    fputs(text, replies);
    fflush(replies);
}

static char *receive(void) {
    uint32_t length;
    char *text = fread(&length, sizeof length, 1, stdin) ? calloc((size_t)length + 1, 1) : NULL;
    if (!text || fread(text, 1, length, stdin) != length) exit(0);
    return text;
}

static void *device_of(const char *path) {
    void *library = dlopen(path, RTLD_NOW), *platform, *device;
    if (!library) return NULL;
    // A Pixel's library gives out its functions through one of its own.
    void (*enable)(void) = dlsym(library, "enableOpenCL");
    void *(*load)(const char *) = enable ? dlsym(library, "loadOpenCLPointer") : NULL;
    if (enable) enable();
#define FOUND(name) (name = load ? load("cl" #name) : dlsym(library, "cl" #name))
    if (!(FOUND(GetPlatformIDs) && FOUND(GetDeviceIDs) && FOUND(GetDeviceInfo) && FOUND(CreateContext) &&
          FOUND(CreateProgramWithSource) && FOUND(BuildProgram) && FOUND(GetProgramBuildInfo) && FOUND(ReleaseProgram)))
        return NULL;
    if (GetPlatformIDs(1, &platform, NULL)) return NULL;
    if (GetDeviceIDs(platform, DEVICE_TYPE_GPU, 1, &device, NULL) && GetDeviceIDs(platform, UINT32_MAX, 1, &device, NULL))
        return NULL;
    return device;
}

// A build that hangs must not outlive the checker, whose end closes our input.
static void *watch(void *unused) {
    struct pollfd input = {STDIN_FILENO, POLLHUP, 0};
    while (poll(&input, 1, -1) < 1) continue;
    _exit(0);
    return unused;
}

int main(void) {
    // What a driver prints must not get among the replies.
    replies = fdopen(dup(STDOUT_FILENO), "wb");
    dup2(STDERR_FILENO, STDOUT_FILENO);
    fputs("tilewright helper ready\n", replies);

    void *device = NULL;
    for (size_t i = 0; !device && i < sizeof drivers / sizeof *drivers; i++) device = device_of(drivers[i]);
    int32_t status = -1;
    void *context = device ? CreateContext(NULL, 1, &device, NULL, NULL, &status) : NULL;
    if (!context) {
        reply(status, device ? "the driver gives no context" : "no OpenCL library there offers a device");
        return 1;
    }
    char name[256] = "", version[512] = "", text[sizeof name + sizeof version];
    GetDeviceInfo(device, DEVICE_NAME, sizeof name, name, NULL);
    GetDeviceInfo(device, DRIVER_VERSION, sizeof version, version, NULL);
    snprintf(text, sizeof text, "%s\n%s", name, version);
    reply(0, text);

    pthread_t watcher;
    pthread_create(&watcher, NULL, watch, NULL);
    for (;;) {
        char *options = receive(), *source = receive();
        void *program = CreateProgramWithSource(context, 1, (const char **)&source, NULL, &status);
        size_t length = 0;
        if (program) {
            status = BuildProgram(program, 1, &device, options, NULL, NULL);
            GetProgramBuildInfo(program, device, PROGRAM_BUILD_LOG, 0, NULL, &length);
        }
        char *log = calloc(length + 1, 1);
        if (!log) return 1;
        if (length) GetProgramBuildInfo(program, device, PROGRAM_BUILD_LOG, length, log, NULL);
        snprintf(text, sizeof text, "the driver returned %d", (int)status);
        reply(status, status && !*log ? text : log);
        if (program) ReleaseProgram(program);
        free(log), free(source), free(options);
    }
}
