/* The limit for benchmarks/speed.py: MPI called from a plain loop. */

#include <mpi.h>
#include <string.h>

/* Makes `calls` dependent calls on `count` floats. The first reads `x`; `a` and
   `b` are scratch. Returns the one that holds the last result. */
float *loop(const char *op, const float *x, float *a, float *b, int count,
            long calls) {
  MPI_Comm comm = MPI_COMM_WORLD;
  int rank, size;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  int left = (rank + size - 1) % size, right = (rank + 1) % size;
  int row = count / size;
  int allreduce = !strcmp(op, "allreduce"), bcast = !strcmp(op, "bcast");
  int sendrecv = !strcmp(op, "sendrecv");
  memcpy(a, x, count * sizeof(float));
  for (long i = 0; i < calls; ++i) {
    if (allreduce) {
      MPI_Allreduce(MPI_IN_PLACE, a, count, MPI_FLOAT, MPI_SUM, comm);
    } else if (bcast) {
      MPI_Bcast(a, count, MPI_FLOAT, 0, comm);
    } else {
      if (sendrecv) {
        MPI_Sendrecv(a, count, MPI_FLOAT, right, 0, b, count, MPI_FLOAT, left,
                     0, comm, MPI_STATUS_IGNORE);
      } else {
        MPI_Alltoall(a, row, MPI_FLOAT, b, row, MPI_FLOAT, comm);
      }
      float *result = b;
      b = a;
      a = result;
    }
  }
  return a;
}
