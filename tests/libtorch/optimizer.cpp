// Tests distributed_optimizer. Ranks that each train on a share of a batch must get the result of
// plain LibTorch on the whole batch.

#include <sstream>

#include "libtorch/model.hpp"

using namespace test;

TEST_CASE("ranks on shares of a batch match one on the whole") {
  const int size = GENERATE(2, 3);
  const std::string name = GENERATE("SGD", "Adam", "Adagrad");
  const bool sharded = GENERATE(false, true);
  const std::size_t passes = GENERATE(1, 2);
  const bool overlaps = GENERATE(true, false);
  CAPTURE(size, name, sharded, passes, overlaps);
  run_torch_ranks(size, [&](communicator& comm) {
    trainee whole(0, nullptr, name);
    train(whole.model, *whole.optimizer, 0, 1, {passes});

    trainee own(comm.rank(), &comm, name);
    hvcore::distributed_optimizer optimizer(
        comm, *own.optimizer, own.model,
        {.passes_per_step = passes, .sharded = sharded, .overlap = overlaps});
    train(own.model, optimizer, comm.rank(), comm.size(), {passes});
    expect_alike(own.model, whole.model, 1e-9);
    expect(!own.model.never->weight.grad().defined());
    expect(sharded || !overlaps || comm.stats().mapped_tensors != 0);

    const torch::Tensor bits = own.model.twice->weight.detach().unsqueeze(0);
    const torch::Tensor all = hvcore::to_torch(comm.allgather(hvcore::view_of(bits)));
    expect(all.eq(bits).all().item<bool>());
  });
}

TEST_CASE("without overlap, grad() is reduced where it lies unless somebody else holds it") {
  run_torch_ranks(2, [](communicator& comm) {
    nn::Linear layer(3, 1);
    torch::optim::SGD sgd(layer->parameters(), 0.1);
    hvcore::distributed_optimizer optimizer(comm, sgd, *layer, {.overlap = false});
    (layer(torch::ones({1, 3})).sum() * (2 * comm.rank() + 1)).backward();
    const void* const address = layer->weight.grad().data_ptr();
    const torch::Tensor held = layer->bias.grad().detach();
    optimizer.synchronize();
    expect(layer->weight.grad().data_ptr() == address);
    expect(layer->weight.grad().eq(2).all().item<bool>());
    expect_equal(layer->bias.grad().item<int>(), 2);
    expect_equal(held.item<int>(), 2 * comm.rank() + 1);
  });
}

TEST_CASE("a step that throws halfway can be discarded, and borrowed memory is left alone") {
  const bool overlaps = GENERATE(false, true);
  run_torch_ranks(2, [&](communicator& comm) {
    nn::Linear layer(3, 1);
    torch::optim::SGD sgd(layer->parameters(), 0.1);
    hvcore::distributed_optimizer optimizer(comm, sgd, *layer, {.overlap = overlaps});
    layer->weight.sum().backward();
    layer->bias.mutable_grad() = torch::ones({7});
    expect_error<c10::Error>([&] { optimizer.step(); }, {"shape"});
    optimizer.zero_grad();

    auto borrowed = static_cast<float>(2 * comm.rank());
    layer->weight.sum().backward();
    layer->bias.mutable_grad() = torch::from_blob(&borrowed, {1});
    optimizer.step();
    expect_equal(layer->bias.grad().item<int>(), 1);
    expect_equal(static_cast<int>(borrowed), 2 * comm.rank());
  });
}

TEST_CASE("clipping matches LibTorch's") {
  const bool sharded = GENERATE(false, true);
  run_torch_ranks(3, [&](communicator& comm) {
    std::vector<double> norms;
    trainee whole(0, nullptr, "SGD");
    train(whole.model, *whole.optimizer, 0, 1, {},
          [&] { norms.push_back(nn::utils::clip_grad_norm_(whole.model.parameters(), 0.1)); });

    trainee own(0, &comm, "SGD");
    hvcore::distributed_optimizer optimizer(
        comm, *own.optimizer, own.model,
        {.max_norm = 0.1, .sharded = sharded, .overlap = comm.rank() != 1});
    auto wanted = norms.begin();
    train(own.model, optimizer, comm.rank(), comm.size(), {}, [&] {
      expect(*wanted > 0.1 && std::abs(optimizer.synchronize().value_or(0) - *wanted) < 1e-4);
      ++wanted;
    });
    expect_alike(own.model, whole.model, 1e-5);  // LibTorch adds 1e-6 to the norm.
  });
}

TEST_CASE("sharded state is a share of the whole, and is saved whole for any number of ranks") {
  run_torch_ranks(3, [](communicator& comm) {
    trainee whole(0, nullptr, "Adam");
    train(whole.model, *whole.optimizer, 0, 1, {});

    trainee first(0, &comm, "Adam");
    hvcore::distributed_optimizer optimizer(comm, *first.optimizer, first.model, {.sharded = true});
    train(first.model, optimizer, comm.rank(), comm.size(), {.end_step = 3});
    std::int64_t held = 0;
    for (const auto& [key, state] : first.optimizer->state()) {
      const torch::Tensor& moment = dynamic_cast<torch::optim::AdamParamState&>(*state).exp_avg();
      held += static_cast<std::int64_t>(moment.storage().nbytes() / sizeof(double));
    }
    expect(held >= 40 && held <= 53);  // The whole state has 141 elements.

    std::stringstream saved;
    torch::serialize::OutputArchive out;
    first.model.save(out);
    optimizer.save(out);
    out.save_to(saved);
    train(first.model, optimizer, comm.rank(), comm.size(), {.first_step = 3});
    expect_alike(first.model, whole.model, 1e-9);

    if (communicator pair = comm.subgroup({0, 1})) {
      trainee second(5, &pair, "Adam");
      if (pair.rank() == 0) {
        torch::serialize::InputArchive in;
        in.load_from(saved);
        second.model.load(in);
        second.optimizer->load(in);
      }
      hvcore::distributed_optimizer resumed(pair, *second.optimizer, second.model,
                                            {.sharded = true});
      train(second.model, resumed, pair.rank(), pair.size(), {.first_step = 3});
      expect_alike(second.model, whole.model, 1e-9);
    }
  });
}

TEST_CASE("two optimizers share a communicator, and a pass that is not stepped is discarded") {
  run_torch_ranks(2, [](communicator& comm) {
    const torch::Tensor a = torch::ones(3, torch::requires_grad());
    const torch::Tensor b = torch::ones(3, torch::requires_grad());
    torch::optim::SGD plain_a({a}, 1);
    torch::optim::SGD plain_b({b}, 1);
    const nn::Module none;
    hvcore::distributed_optimizer for_a(comm, plain_a, none);
    hvcore::distributed_optimizer for_b(comm, plain_b, none);
    for (auto* const stepped : {&for_a, &for_b}) {
      for_a.zero_grad();
      for_b.zero_grad(false);
      ((a + 2 * b) * (1 + 2 * comm.rank())).sum().backward();
      stepped->step();
    }
    expect(a.eq(-1).all().item<bool>() && b.eq(-3).all().item<bool>());
  });
}

TEST_CASE("LBFGS sees the average loss, and sparse gradients count as dense") {
  run_torch_ranks(2, [](communicator& comm) {
    nn::Embedding table(nn::EmbeddingOptions(3, 1).sparse(true));
    torch::optim::LBFGS lbfgs(table->parameters(),
                              torch::optim::LBFGSOptions().line_search_fn("strong_wolfe"));
    hvcore::distributed_optimizer optimizer(comm, lbfgs, *table);
    optimizer.step([&] {
      optimizer.zero_grad();
      torch::Tensor loss = (table(torch::tensor({1})) - 4 * comm.rank()).square().sum();
      loss.backward();
      return loss;
    });
    expect(std::abs(table->weight[1].item<double>() - 2) < 1e-3);
  });
}

TEST_CASE("gradients outlive the wrapper, and its hooks do not") {
  run_torch_ranks(2, [](communicator& comm) {
    nn::Linear layer(100, 100);
    torch::optim::SGD sgd(layer->parameters(), 1);
    {
      hvcore::distributed_optimizer optimizer(comm, sgd, *layer, {.sharded = true});
      layer->bias.sum().backward();
      optimizer.step();
    }
    expect(sgd.param_groups()[0].params()[1].is_same(layer->bias));
    layer->zero_grad(false);
    layer->bias.sum().backward();
    layer->bias.sum().backward();
    expect(layer->bias.grad().eq(2).all().item<bool>());
  });
}

TEST_CASE("a gradient may be changed after synchronize(), and not before") {
  const bool sharded = GENERATE(false, true);
  run_torch_ranks(2, [&](communicator& comm) {
    const torch::Tensor x = torch::zeros(4, torch::requires_grad());
    torch::optim::SGD sgd({x}, 1);
    hvcore::distributed_optimizer optimizer(comm, sgd, nn::Module(), {.sharded = sharded});
    x.sum().backward();
    nn::utils::clip_grad_norm_(x, 0.1);
    expect_error<hvcore::usage_error>([&] { optimizer.step(); }, {"call synchronize() first"});
    optimizer.zero_grad(false);
    x.sum().backward();
    optimizer.synchronize();
    x.mutable_grad() = x.grad() * 3;
    optimizer.step();
    expect(x.eq(-3).all().item<bool>());
  });
}

TEST_CASE("a released optimizer has its whole state, and a slice of one is rejected") {
  run_torch_ranks(2, [](communicator& comm) {
    trainee whole(0, nullptr, "Adam");
    train(whole.model, *whole.optimizer, 0, 1, {});

    trainee own(0, &comm, "Adam");
    hvcore::distributed_optimizer first(comm, *own.optimizer, own.model, {.sharded = true});
    train(own.model, first, comm.rank(), comm.size(), {.end_step = 3});
    std::stringstream slices;
    torch::save(*own.optimizer, slices);
    first.release();
    hvcore::distributed_optimizer second(comm, *own.optimizer, own.model);
    train(own.model, second, comm.rank(), comm.size(), {.first_step = 3});
    expect_alike(own.model, whole.model, 1e-9);

    torch::load(*whole.optimizer, slices);
    const auto wrap = [&] {
      hvcore::distributed_optimizer(comm, *whole.optimizer, whole.model, {.sharded = true}).step();
    };
    expect_error<hvcore::usage_error>(wrap, {"saved while sharded"});
  });
}

TEST_CASE("what would let replicas drift apart is rejected") {
  run_torch_ranks(2, [](communicator& comm) {
    using hvcore::usage_error;
    nn::Linear odd(2, 3 + comm.rank());
    torch::optim::SGD for_odd(odd->parameters(), 1);
    expect_error<hvcore::mismatch_error>(
        [&] { hvcore::distributed_optimizer(comm, for_odd, *odd).step(); },
        {"rank 0 has 'weight' (float32 [3, 2])", "rank 1 has 'weight' (float32 [4, 2])"});

    nn::Linear layer(2, 3);
    layer->bias.requires_grad_(false);
    torch::optim::SGD sgd(layer->parameters(), 1);
    hvcore::distributed_optimizer optimizer(comm, sgd, *layer);
    layer->weight.sum().backward();
    expect_error<usage_error>([&] { layer->weight.sum().backward(); },
                              {"'weight'", "passes_per_step"});
    optimizer.zero_grad();
    layer->bias.requires_grad_(true).sum().backward();
    expect_error<usage_error>([&] { optimizer.step(); }, {"'bias' has been unfrozen"});
    layer->to(torch::kFloat64);
    expect_error<usage_error>([&] { optimizer.step(); }, {"'weight' has been moved"});
    sgd.add_param_group(torch::optim::OptimizerParamGroup(odd->parameters()));
    expect_error<usage_error>([&] { optimizer.step(); }, {"list of parameters has changed"});
  });
}
