// Threads for CPU kernels that are called over and over. team.c says why this is not OpenMP.
//
// run_team(members, work, argument) calls work(argument, m) once for each m below `members`, and
// returns when all have ended. They may run on one thread, in turn, so none may wait for another.

typedef void work_t(void *argument, int member);

// Set when the kernel is loaded.
void (*run_team)(int members, work_t *work, void *argument);
