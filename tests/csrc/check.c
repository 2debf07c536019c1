/* Runs the tests whose names contain the argument, or all. None may leave a thread or descriptor.
 */
#include "check.h"

#include <dirent.h>
#include <string.h>
#include <unistd.h>

static struct {
    const char *name;
    void (*body)(void);
} tests[64];
static size_t test_count;

void add_test(const char *name, void (*body)(void)) {
    CHECK(test_count < COUNT(tests));
    tests[test_count].name = name;
    tests[test_count++].body = body;
}

void nap(int64_t ns) { usleep((useconds_t)(ns / MICROSECOND)); }

pthread_t spawn(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, body, argument));
    return thread;
}

void *join(pthread_t thread) {
    void *result;
    CHECK(!pthread_join(thread, &result));
    return result;
}

void *allocate(size_t bytes) {
    void *memory;
    CHECK(!posix_memalign(&memory, 128, bytes));
    return memset(memory, 0, bytes);
}

int count_threads(const char *prefix) {
    int count = 0;
    DIR *folder = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(folder));) {
        char path[300], name[32];
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", entry->d_name);
        FILE *file = entry->d_name[0] == '.' ? NULL : fopen(path, "r");
        if (!file) continue;
        count += fgets(name, sizeof name, file) && !strncmp(name, prefix, strlen(prefix));
        fclose(file);
    }
    closedir(folder);
    return count;
}

int count_descriptors(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

int main(int argc, char **argv) {
    int descriptors = count_descriptors(), passed = 0;
    for (size_t index = 0; index < test_count; index++) {
        if (argc > 1 && !strstr(tests[index].name, argv[1])) continue;
        int64_t start = now_ns();
        alarm(120);
        tests[index].body();
        EVENTUALLY(!count_threads("hetccl-"));
        CHECK(count_descriptors() == descriptors);
        fprintf(stderr, "%5d ms  %s\n", (int)((now_ns() - start) / MILLISECOND), tests[index].name);
        passed++;
    }
    fprintf(stderr, "%d passed\n", passed);
    return !passed;
}
