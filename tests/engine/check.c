#include "check.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <unistd.h>

char doing[256];
static pid_t first_process;

void fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "FAILED %s\n  %s:%d: ", doing, file, line);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    _exit(EXIT_BROKEN_PROMISE);
}

/* A sanitizer's report, a failed assertion and a hang all end here. */
static void report_signal(int number)
{
    dprintf(STDERR_FILENO, "%s %s\n", number == SIGALRM ? "HANGS" : "CRASHED", doing);
    _exit(EXIT_FAILURE);
}

void begin_test(int argc, char **argv, uint64_t *first, uint64_t *count)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s FIRST_SEED SEEDS\n", argv[0]);
        exit(2);
    }
    *first = strtoull(argv[1], NULL, 10);
    *count = strtoull(argv[2], NULL, 10);
    first_process = getpid();
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGALRM, report_signal);
    signal(SIGABRT, report_signal);
    expect_progress();
}

void expect_progress(void) { alarm(60); }

uint64_t random_bits(uint64_t *state)
{
    uint64_t z = *state += 0x9E3779B97F4A7C15u;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9u;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBu;
    return z ^ (z >> 31);
}

uint64_t random_below(uint64_t *state, uint64_t bound) { return random_bits(state) % bound; }

void random_fill(uint64_t *state, uint8_t *data, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += 8) {
        uint64_t bits = random_bits(state);
        memcpy(data + at, &bits, bytes - at < 8 ? bytes - at : 8);
    }
}

const char *join(path_text path, const char *folder, const char *name)
{
    CHECK(snprintf(path, sizeof(path_text), "%s/%s", folder, name) < (int)sizeof(path_text));
    return path;
}

const char *scratch_folder(path_text path, const char *name)
{
    snprintf(path, sizeof(path_text), "/dev/shm/embervault-test-%d-%s", (int)first_process, name);
    return path;
}

void remove_folder(const char *folder)
{
    DIR *listing = opendir(folder);
    if (!listing) return;
    for (struct dirent *entry; (entry = readdir(listing));)
        if (entry->d_name[0] != '.') CHECK(unlinkat(dirfd(listing), entry->d_name, 0) == 0);
    closedir(listing);
    CHECK(rmdir(folder) == 0);
}

uint8_t *read_file(const char *path, size_t *bytes)
{
    struct stat file;
    int fd = open(path, O_RDONLY);
    CHECK(fd >= 0 && fstat(fd, &file) == 0);
    *bytes = (size_t)file.st_size;
    uint8_t *data = malloc(*bytes ? *bytes : 1);
    CHECK(read(fd, data, *bytes) == file.st_size);
    close(fd);
    return data;
}

void write_file(const char *path, const uint8_t *data, size_t bytes)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0666);
    CHECK(fd >= 0 && (!bytes || write(fd, data, bytes) == (ssize_t)bytes));
    close(fd);
}
