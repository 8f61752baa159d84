metric_averages metrics;
metrics.add("loss", comm.rank(), 20);  // A mean, and how many samples it covers.
assert(metrics.reduce(comm).at("loss") == 1);  // Collective; then it starts afresh.

const warm_up rate{.from = 0.5, .to = 0.5 * comm.size(), .steps = 100};
assert(rate(50) == 1 && rate(1000) == 1.5);
