// Includes everything for elastic training, which goes on from a checkpoint when a rank is lost,
// and can admit new ranks. See docs/elastic.md and docs/growth.md.
#pragma once

#include <hvcore/supervised_spawn.hpp>
#include <hvcore/training/elastic_state.hpp>
#include <hvcore/training/membership.hpp>
#include <hvcore/training/run_elastic.hpp>
