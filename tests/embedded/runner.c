/* Calls exported functions as machines.py asks: on the host under the sanitizers, or freestanding on Xtensa. */

#include <stddef.h>
#include <stdint.h>

#include "kernels.h" /* the exported files, `functions`, and the sizes in capitals */

struct request {
    int32_t function, start, length;
    struct {
        int32_t pointer, low, size;
    } arguments[4];
};

static uint8_t memory[PAGE + ARENA + PAGE] __attribute__((aligned(PAGE)));

#ifdef __XTENSA__

enum { READ = 12, WRITE = 13, PROTECT = 82, EXIT = 118 };

static long system_call(long number, long first, long second, long third)
{
    register long a2 __asm__("a2") = number, a6 __asm__("a6") = first;
    register long a3 __asm__("a3") = second, a4 __asm__("a4") = third;
    __asm__ volatile("syscall" : "+r"(a2) : "r"(a6), "r"(a3), "r"(a4) : "memory");
    return a2;
}

#define ASAN_POISON_MEMORY_REGION(start, size)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#define main _start

#else

#include <sanitizer/asan_interface.h>
#include <sys/syscall.h>

long syscall(long number, ...);
#define system_call syscall
enum { READ = SYS_read, WRITE = SYS_write, PROTECT = SYS_mprotect, EXIT = SYS_exit_group };

#endif

static void transfer(long number, long file, void *start, long length)
{
    for (long done = 0, count; done < length; done += count) {
        count = system_call(number, file, (long)start + done, length - done);
        if (count <= 0) system_call(EXIT, 0L, 0L, 0L);
    }
}

int main(void)
{
    uint8_t *const arena = memory + PAGE;
    if (system_call(PROTECT, (long)memory, (long)PAGE, 0L) || system_call(PROTECT, (long)arena + ARENA, (long)PAGE, 0L)) {
        system_call(EXIT, 1L, 0L, 0L);
    }
    for (;;) {
        struct request request;
        void *pointers[4];
        int32_t reply[2] = {0, 0};
        transfer(READ, 0, &request, sizeof request);
        transfer(READ, 0, arena + request.start, request.length);
        ASAN_POISON_MEMORY_REGION(arena + request.start, request.length);
        for (int index = 0; index < 4; index++) {
            pointers[index] = request.arguments[index].pointer < 0 ? NULL : arena + request.arguments[index].pointer;
            ASAN_UNPOISON_MEMORY_REGION(arena + request.arguments[index].low, request.arguments[index].size);
        }
#ifdef __XTENSA__
        volatile uint8_t *stack;
        __asm__ volatile("mov %0, a1" : "=r"(stack));
        for (int depth = 1; depth <= STACK; depth++) stack[-depth] = PAINT;
#endif
        if (request.function & 1) {
            reply[0] = functions[request.function >> 1].out_shape(pointers[0], pointers[1]);
        } else {
            reply[0] = functions[request.function >> 1].copy(pointers[0], pointers[1], pointers[2], pointers[3]);
        }
#ifdef __XTENSA__
        for (reply[1] = STACK; reply[1] > 0 && stack[-reply[1]] == PAINT;) reply[1]--;
#endif
        ASAN_UNPOISON_MEMORY_REGION(arena + request.start, request.length);
        transfer(WRITE, 1, reply, sizeof reply);
        transfer(WRITE, 1, arena + request.start, request.length);
    }
}
