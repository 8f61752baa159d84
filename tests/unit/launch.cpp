// Tests how the environment variables of each launcher become an shm_group.

#include <string>

#include <hvcore/detail/bootstrap/shm_group_setup.hpp>

#include "support/catch.hpp"
#include "support/expect.hpp"
#include "support/scoped_environment.hpp"

namespace {

using variable_list = std::initializer_list<std::pair<const char*, std::string>>;

hvcore::shm_group group_under(variable_list variables) {
  const test::scoped_environment launch(variables);
  return hvcore::detail::group_from_environment();
}

void check_is_rank_1_of_3(variable_list variables, const char* in_job) {
  const hvcore::shm_group group = group_under(variables);
  CHECK(group.rank == 1);
  CHECK(group.size == 3);
  test::expect_mentions(group.job, {in_job});
}

void check_is_rejected(variable_list variables, test::phrases wanted) {
  const auto read = [&] { return group_under(variables); };
  CHECK_NOTHROW(test::expect_error<hvcore::usage_error>(read, wanted));
}

}  // namespace

TEST_CASE("each launcher's variables give the group") {
  check_is_rank_1_of_3({{"HVCORE_RANK", "1"}, {"HVCORE_SIZE", " 3\r"}, {"HVCORE_JOB", "j"}}, "j");
  check_is_rank_1_of_3(
      {{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "3"}, {"PMIX_NAMESPACE", "77"}},
      "77");
  check_is_rank_1_of_3({{"PMI_RANK", "1"}, {"PMI_SIZE", "3"}, {"PMI_JOBID", "78"}}, "78");
  check_is_rank_1_of_3({{"RANK", "1"}, {"WORLD_SIZE", "3"}, {"MASTER_PORT", "79"}}, "79");
  check_is_rank_1_of_3({{"SLURM_PROCID", "1"},
                        {"SLURM_NTASKS", "3"},
                        {"SLURM_JOB_ID", "80"},
                        {"SLURM_STEP_ID", "0"}},
                       "80");
}

TEST_CASE("the innermost launcher wins") {
  check_is_rank_1_of_3({{"SLURM_PROCID", "0"},
                        {"SLURM_NTASKS", "1"},
                        {"SLURM_STEP_ID", "0"},
                        {"RANK", "1"},
                        {"WORLD_SIZE", "3"},
                        {"TORCHELASTIC_RUN_ID", "run"}},
                       "run");
}

TEST_CASE("no launcher, or a batch script, is a group of one") {
  CHECK(group_under({}).size == 1);
  CHECK(group_under({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}).size == 1);
}

TEST_CASE("a launch that is half described is an error") {
  check_is_rejected({{"HVCORE_RANK", "0"}}, {"HVCORE_RANK is set but HVCORE_SIZE is not"});
  check_is_rejected({{"WORLD_SIZE", "2"}}, {"RANK is not"});
  check_is_rejected({{"HVCORE_JOB", "j"}}, {"set HVCORE_RANK and HVCORE_SIZE"});
  check_is_rejected({{"HVCORE_RANK", "0"}, {"HVCORE_SIZE", "2"}}, {"HVCORE_JOB is not set"});
  check_is_rejected({{"HVCORE_RANK", "2"}, {"HVCORE_SIZE", "2"}}, {"ranks count from 0"});
  check_is_rejected({{"HVCORE_RANK", "0"}, {"HVCORE_SIZE", "9999"}}, {"1 to 512"});
}

TEST_CASE("a launch on several hosts is not mistaken for one") {
  check_is_rejected({{"OMPI_COMM_WORLD_RANK", "0"},
                     {"OMPI_COMM_WORLD_SIZE", "4"},
                     {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}},
                    {"one host", "hierarchical_backend"});
  check_is_rejected({{"SLURM_STEP_ID", "0"},
                     {"SLURM_PROCID", "0"},
                     {"SLURM_NTASKS", "2"},
                     {"SLURM_STEP_NUM_NODES", "2"}},
                    {"one host"});
}

TEST_CASE("Horovod's variables give the group") {
  check_is_rank_1_of_3(
      {{"HOROVOD_RANK", "1"}, {"HOROVOD_SIZE", "3"}, {"HOROVOD_GLOO_RENDEZVOUS_PORT", "81"}}, "81");
}

TEST_CASE("a sign of peers is an error, unless the process is told to run alone") {
  for (const auto& [name, value] : variable_list{{"PET_NNODES", "1:4"},
                                                 {"JOB_COMPLETION_INDEX", "0"},
                                                 {"PBS_VNODENUM", "1"},
                                                 {"LSF_PM_TASKID", "1"},
                                                 {"MV2_COMM_WORLD_SIZE", "2"},
                                                 {"PMIX_RANK", "1"},
                                                 {"FLUX_JOB_SIZE", "2"}}) {
    check_is_rejected({{name, value}}, {name, "HVCORE_SIZE=1"});
    check_is_rejected(
        {{name, value}, {"SLURM_STEP_ID", "0"}, {"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "1"}},
        {name});
    CHECK(group_under({{name, value}, {"HVCORE_RANK", "0"}, {"HVCORE_SIZE", "1"}}).size == 1);
  }
  CHECK(group_under({{"PBS_VNODENUM", "0"}, {"PET_NNODES", "1"}, {"FLUX_JOB_SIZE", "1"}}).size ==
        1);
}

TEST_CASE("a size of 1 that is left over from something else hides no peers") {
  for (const auto& [name, value] : variable_list{{"LOCAL_RANK", "3"},
                                                 {"HOROVOD_SIZE", "4"},
                                                 {"JOB_COMPLETION_INDEX", "2"},
                                                 {"SLURM_PROCID", "2"},
                                                 {"SLURM_STEP_NUM_TASKS", "4"}}) {
    check_is_rejected({{name, value}}, {name});
    check_is_rejected({{name, value}, {"RANK", "0"}, {"WORLD_SIZE", "1"}}, {name});
  }
  CHECK(group_under({{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"JOB_COMPLETION_INDEX", "0"}}).size == 1);
}
