communicator half = comm.split(comm.rank() % 2);  // Ordered by key; a negative color opts out.
half.barrier();

if (communicator pair = comm.subgroup({0, 2})) {  // In ascending order.
  pair.barrier();
}
