/*
 * A model of recovery between hosts, for the model checker Spin. It follows network_consensus.hpp
 * and regroup.hpp, and checks that with a quorum required, a job never becomes two.
 *
 * Generation 0 is the group in which the job started. Its ranks vote in rounds until they adopt a
 * group of generation 1, which may fail too, and so on.
 *
 * A message is a fact that its sender has published. A receiver may see it, or may give up before
 * it arrives. That covers every pause of a rank and every partition of the network, for any length
 * of time. A rank may crash between any two steps, and one that throws behaves as if it had
 * crashed. Connections are ordered, so a rank that sees one end has seen all that was sent on it.
 *
 * Two shortcuts keep the search small and lose nothing. A crash happens only at the moment when
 * another rank needs it for a quorum, since until then it looks like a pause. And a rank casts its
 * first vote as soon as it is in a group, since the others may ignore that vote.
 *
 * An admission (resizer.hpp) is a recovery whose first new group also has the newcomers, if all old
 * ranks have voted. A newcomer enters that group once it knows that all old ranks have. Otherwise
 * it retires, as a rank that leaves on request does. To the others, that is a crash.
 *
 * Where the code could stop a rank for several reasons, the model may leave some out. It thus has
 * every behaviour of the code, and more.
 *
 * RANKS        The number of ranks.
 * NEWCOMERS    How many of those, the last ones, are newcomers. The default is 0.
 * DECISIONS    The most rounds that one rank goes through, over all generations.
 * PROGRESS     Reports an error if the job recovers twice, which shows that the model can do that.
 *              With newcomers, the first time is their admission.
 *
 * Each of these leaves out one rule, without which the job can split:
 * NO_QUORUM    The ranks that go on must be a quorum.
 * NO_MOVED     A rank that has sent "moved" does not count as dead.
 * NO_EXCLUDED  A rank that has sent "excluded" does not count as dead, even if it is no longer a
 *              member. (From a member, that message makes the receiver throw.)
 * NO_CONFIRMATION  A newcomer votes only once it knows that all old ranks have adopted its group.
 */

#ifndef NEWCOMERS
#define NEWCOMERS 0
#endif

#define GENERATIONS 2 /* The groups of generation 2 train, but do not recover. */
#define EVERYONE ((1 << RANKS) - 1)
#define OLD_RANKS (EVERYONE >> NEWCOMERS)
#define HAS(set, rank) (((set) >> (rank)) & 1)
#define COUNT(set) (HAS(set, 0) + HAS(set, 1) + HAS(set, 2) + HAS(set, 3))
#define LOWEST(set) ((set) & -(set))

/* A decision is a set of ranks and this flag. */
#define UNANIMOUS 16

/* A group's name consists of the round and the decision that formed it, after its parent's name. */
#define NAME(parent, round, ranks) ((parent) * 128 + (round) * 16 + (ranks))
#define RANKS_OF(name) ((name) & EVERYONE)
#define ROUND_OF(name) ((name) / 16 % 8)

/* What one rank has done in one group. */
typedef part {
  short group;
  byte votes;                   /* The number of rounds in which it has voted. */
  byte yes;                     /* Bit r is its vote in round r. */
  byte decision[DECISIONS + 1]; /* Entry r is for round r. Entry 0 is the whole group. */
  byte excluded                 /* The ranks to which it has sent "excluded". */
}

typedef history {
  part in_[GENERATIONS + 1];
  byte generation;
  byte decisions
}

history rank[RANKS];
byte crashed;

/* The ranks of the last group that all its ranks adopted, and that could therefore train. */
byte training = EVERYONE;


#define GEN rank[me].generation
#define OWN rank[me].in_[GEN]
#define ROUND OWN.votes
#define MEMBERS (OWN.decision[ROUND - 1] & EVERYONE)
#define THEIRS(r) rank[r].in_[GEN]
#define SHARES_GROUP(r) (rank[r].generation >= GEN && THEIRS(r).group == OWN.group)
#define HAS_VOTED(r) (HAS(MEMBERS, r) && SHARES_GROUP(r) && THEIRS(r).votes >= ROUND)

/* A rank of this group has closed its connections, and has not crashed: it has either adopted a
 * later group, or dropped this one and voted again in the parent. */
#define HAS_MOVED(r) \
  (SHARES_GROUP(r) -> rank[r].generation > GEN : \
   GEN > 0 && rank[r].in_[GEN - 1].votes > ROUND_OF(OWN.group) + 1)

#ifdef NO_MOVED
#define LOOKS_DEAD(r) (HAS(crashed, r) || HAS_MOVED(r))
#else
#define LOOKS_DEAD(r) (HAS(crashed, r) && !HAS_MOVED(r))
#endif

#ifdef NO_EXCLUDED
#define HAS_EXCLUDED_ME(r) (HAS(MEMBERS, r) && SHARES_GROUP(r) && HAS(THEIRS(r).excluded, me))
#else
#define HAS_EXCLUDED_ME(r) (SHARES_GROUP(r) && HAS(THEIRS(r).excluded, me))
#endif

/* Sets `holds` to whether `present` is a quorum, given the most that this rank can know. */
inline check_quorum() {
  gone = 0;
  for (other : 0 .. RANKS - 1) {
    gone = gone | (LOOKS_DEAD(other) && !HAS_EXCLUDED_ME(other)) << other
  }
  missing = OWN.decision[0] & ~present & ~gone;
#ifdef NO_QUORUM
  holds = true
#else
  holds = COUNT(missing) < COUNT(present) ||
          (COUNT(missing) == COUNT(present) && LOWEST(present) < LOWEST(missing))
#endif
}

/* After the first round, a rank votes yes only if it has connected to all ranks of its last
 * decision, which they must share. */
inline vote() {
  holds = true;
  for (other : 0 .. RANKS - 1) {
    holds = holds && (!HAS(OWN.decision[ROUND], other) ||
                      (SHARES_GROUP(other) &&
                       RANKS_OF(THEIRS(other).decision[ROUND]) == RANKS_OF(OWN.decision[ROUND])))
  }
  OWN.excluded = OWN.excluded | (MEMBERS & ~OWN.decision[ROUND]);
  ROUND++;
  if
  :: holds -> OWN.yes = OWN.yes | 1 << ROUND
  :: true
  fi
}

/* Makes `choice` the rank's decision if it is a quorum. Missing ranks may crash to that end. */
inline conclude() {
  do
  :: d_step { present = RANKS_OF(choice); check_quorum() };
     if
     :: holds -> OWN.decision[ROUND] = choice; rank[me].decisions++; break
     :: !holds && HAS(missing & ~crashed, 0) -> crashed = crashed | 1
     :: !holds && HAS(missing & ~crashed, 1) -> crashed = crashed | 2
     :: !holds && HAS(missing & ~crashed, 2) -> crashed = crashed | 4
     :: !holds && HAS(missing & ~crashed, 3) -> crashed = crashed | 8
     :: else -> crashed = crashed_before; break
     fi
  od
}

/* A rank either adopts the decision of a lower rank, or has given up on all of those. It then
 * counts itself, and the higher ranks whose votes have arrived. */
inline decide() {
  select (choice : 0 .. EVERYONE);
  outcome = 0;
  d_step {
    if
    :: choice < me && HAS_VOTED(choice) -> outcome = THEIRS(choice).decision[ROUND]
    :: LOWEST(choice) == 1 << me ->
       outcome = choice | (choice == MEMBERS && ROUND > 1 -> UNANIMOUS : 0);
       for (other : me .. RANKS - 1) {
         if
         :: HAS(choice, other) && !HAS_VOTED(other) -> outcome = 0
         :: HAS(choice, other) && HAS_VOTED(other) && !HAS(THEIRS(other).yes, ROUND) ->
            outcome = outcome & ~UNANIMOUS
         :: else
         fi
       }
    :: else
    fi;
    choice = (HAS(outcome, me) -> outcome : 0)
  };
  if
  :: choice != 0 -> crashed_before = crashed; conclude()
  :: else
  fi
}

/* The group in which the old ranks meet the newcomers. */
#define GROWN NAME(0, 1, EVERYONE)
#define IS_WAITING (!HAS(OLD_RANKS, me) && GEN == 0)
#define IS_ADMISSION (GEN == 0 && ROUND == 2 && MEMBERS == OLD_RANKS)

inline adopt() {
  rank[me].in_[GEN + 1].group =
    (IS_WAITING || IS_ADMISSION -> GROWN : NAME(OWN.group, ROUND - 1, MEMBERS));
  rank[me].in_[GEN + 1].decision[0] = RANKS_OF(rank[me].in_[GEN + 1].group);
  GEN++;
  ROUND = 1;
  holds = true;
  for (other : 0 .. RANKS - 1) {
    holds = holds && (!HAS(OWN.decision[0], other) ||
                      (rank[other].generation == GEN && SHARES_GROUP(other)))
  }
  if
  :: holds ->
     /* Each group that trains must descend from the one that trained before it. */
     assert((OWN.decision[0] & ~training) == 0);
     training = OWN.decision[0];
#ifdef PROGRESS
     assert(GEN < 2 || (NEWCOMERS > 0 && (training & ~OLD_RANKS) == 0))
#endif
  :: else
  fi
}

inline forget() {
  choice = 0; crashed_before = 0; other = 0; gone = 0;
  missing = 0; outcome = 0; present = 0; holds = 0
}

#define IS_ALIVE (!HAS(crashed, me) && !IS_WAITING && GEN < GENERATIONS)
#define HAS_DECIDED (OWN.decision[ROUND] != 0)
#define HAS_AGREED (ROUND > 1 && (OWN.decision[ROUND] & UNANIMOUS) && HAS(OWN.yes, ROUND))

#ifdef NO_CONFIRMATION
#define HAS_INVITED(r) (rank[r].in_[0].decision[1] == OLD_RANKS)
#else
#define HAS_INVITED(r) (rank[r].generation > 0 && rank[r].in_[1].group == GROWN)
#endif
#define LETS_IN(r) (!HAS(OLD_RANKS, r) || HAS_INVITED(r))
#define MAY_ENTER (LETS_IN(0) && LETS_IN(1) && LETS_IN(2) && LETS_IN(RANKS - 1))

proctype survivor(byte me) {
  /* These are 0 between steps, so that they add no states. */
  byte choice, crashed_before, other, gone, missing, outcome, present, holds;
end:
  do
  :: d_step { IS_WAITING && !HAS(crashed, me) && MAY_ENTER ->
              rank[me].decisions = 2; adopt(); forget() }
  :: atomic { IS_ALIVE && HAS_DECIDED && !HAS_AGREED && rank[me].decisions < DECISIONS ->
              vote(); forget() }
  :: atomic { IS_ALIVE && !HAS_DECIDED -> decide(); forget() }
  :: d_step { IS_ALIVE && HAS_AGREED -> adopt(); forget() }
  od
}

init {
  byte me;
  atomic {
    for (me : 0 .. RANKS - 1) {
      rank[me].in_[0].decision[0] = OLD_RANKS;
      rank[me].in_[0].votes = HAS(OLD_RANKS, me);
      run survivor(me)
    }
  }
}
