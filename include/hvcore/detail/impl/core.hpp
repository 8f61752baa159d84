// Defines everything that needs only the standard library and Linux, apart from the CPU kernels.
#pragma once

#include <hvcore/detail/impl/any_backend.hpp>
#include <hvcore/detail/impl/backend.hpp>
#include <hvcore/detail/impl/collective_ops.hpp>
#include <hvcore/detail/impl/elastic_state.hpp>
#include <hvcore/detail/impl/engine.hpp>
#include <hvcore/detail/impl/error.hpp>
#include <hvcore/detail/impl/hierarchical_backend.hpp>
#include <hvcore/detail/impl/membership_core.hpp>
#include <hvcore/detail/impl/order.hpp>
#include <hvcore/detail/impl/parameters.hpp>
#include <hvcore/detail/impl/settings.hpp>
#include <hvcore/detail/impl/shm_backend.hpp>
#include <hvcore/detail/impl/spawn.hpp>
#include <hvcore/detail/impl/supervised_spawn.hpp>
#include <hvcore/detail/impl/text.hpp>
#include <hvcore/detail/impl/transport.hpp>
#include <hvcore/detail/impl/watchdog.hpp>
