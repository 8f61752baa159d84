// Training that goes on when a rank is lost. docs/elastic.md explains it.
#pragma once

#include <hvcore/supervised_spawn.hpp>
#include <hvcore/training/elastic_state.hpp>
#include <hvcore/training/run_elastic.hpp>
