//! Members ordered by score.

use std::ops::{Bound, RangeBounds};

use crate::{
    client::{
        Call, Client,
        convert::{signed, strings, unsigned},
    },
    pb,
};

/// Where a member stands in a sorted set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rank {
    /// Its position, counted from zero.
    pub rank: u64,
    /// Its score.
    pub score: f64,
}

/// # Sorted sets
impl Client {
    /// Adds members or changes their scores, and tells how many are new.
    pub fn zadd(
        &self,
        key: impl Into<String>,
        members: impl IntoIterator<Item = (impl Into<String>, f64)>,
    ) -> Call<'_, pb::ZAddRequest, u64> {
        let members = members
            .into_iter()
            .map(|(member, score)| pb::ScoredMember {
                member: member.into(),
                score,
            })
            .collect();
        let request = pb::ZAddRequest {
            key: key.into(),
            members,
            ..Default::default()
        };
        self.write(request, |response| unsigned(response.added))
    }

    /// Adds to a member's score, and returns the new one.
    pub fn zincr_by(
        &self,
        key: impl Into<String>,
        member: impl Into<String>,
        amount: f64,
    ) -> Call<'_, pb::ZIncrByRequest, f64> {
        let (key, member, by) = (key.into(), member.into(), Some(amount));
        let request = pb::ZIncrByRequest {
            key,
            member,
            by,
            ..Default::default()
        };
        self.count(request, |response| response.score)
    }

    /// Gives a member's rank and score.
    pub fn zrank(
        &self,
        key: impl Into<String>,
        member: impl Into<String>,
    ) -> Call<'_, pb::ZRankRequest, Option<Rank>> {
        let request = pb::ZRankRequest {
            key: key.into(),
            member: member.into(),
            reverse: false,
        };
        self.read(request, |response| {
            response.found.then(|| Rank {
                rank: unsigned(response.rank),
                score: response.score,
            })
        })
    }

    /// Counts the members.
    pub fn zcard(&self, key: impl Into<String>) -> Call<'_, pb::ZCardRequest, u64> {
        self.read(pb::ZCardRequest { key: key.into() }, |response| {
            unsigned(response.count)
        })
    }

    /// Reads members and scores from rank `start` to rank `stop`, both included. A negative rank
    /// counts from the end.
    ///
    /// ```no_run
    /// # async fn example(client: tallybox::client::Client) -> tallybox::client::Result<()> {
    /// for (player, score) in client.zrange("scores", 0, 9).reverse().await? {
    ///     println!("{player}: {score}");
    /// }
    /// # Ok(()) }
    /// ```
    pub fn zrange(
        &self,
        key: impl Into<String>,
        start: i64,
        stop: i64,
    ) -> Call<'_, pb::ZRangeRequest, Vec<(String, f64)>> {
        let request = pb::ZRangeRequest {
            key: key.into(),
            start,
            stop: Some(stop),
            reverse: false,
        };
        self.read(request, |response| pairs(response.members))
    }

    /// Reads the members whose scores lie in a range, such as `10.0..20.0` or `..`.
    pub fn zrange_by_score(
        &self,
        key: impl Into<String>,
        scores: impl RangeBounds<f64>,
    ) -> Call<'_, pb::ZRangeByScoreRequest, Vec<(String, f64)>> {
        let (min, max) = bounds(scores);
        let request = pb::ZRangeByScoreRequest {
            key: key.into(),
            min,
            max,
            ..Default::default()
        };
        self.read(request, |response| pairs(response.members))
    }

    /// Removes members, and tells how many there were.
    pub fn zrem(
        &self,
        key: impl Into<String>,
        members: impl IntoIterator<Item: Into<String>>,
    ) -> Call<'_, pb::ZRemRequest, u64> {
        let request = pb::ZRemRequest {
            key: key.into(),
            members: strings(members),
        };
        self.write(request, |response| unsigned(response.removed))
    }

    /// Removes the members whose scores lie in a range, and tells how many there were.
    pub fn zrem_range_by_score(
        &self,
        key: impl Into<String>,
        scores: impl RangeBounds<f64>,
    ) -> Call<'_, pb::ZRemRangeByScoreRequest, u64> {
        let (min, max) = bounds(scores);
        let request = pb::ZRemRangeByScoreRequest {
            key: key.into(),
            min,
            max,
        };
        self.write(request, |response| unsigned(response.removed))
    }

    /// Removes the members from rank `start` to `stop`, lowest score first, and tells how many
    /// there were. A negative rank counts from the end, so `0, -101` keeps the best hundred.
    pub fn zrem_range_by_rank(
        &self,
        key: impl Into<String>,
        start: i64,
        stop: i64,
    ) -> Call<'_, pb::ZRemRangeByRankRequest, u64> {
        let key = key.into();
        let request = pb::ZRemRangeByRankRequest { key, start, stop };
        self.write(request, |response| unsigned(response.removed))
    }
}

impl Call<'_, pb::ZAddRequest, u64> {
    /// Keeps each member's best score.
    pub fn only_if_greater(mut self) -> Self {
        self.request.only_if_greater = true;
        self
    }
}

impl<T> Call<'_, pb::ZRangeByScoreRequest, T> {
    /// Skips this many matches.
    pub fn offset(mut self, members: u64) -> Self {
        self.request.offset = signed(members);
        self
    }

    /// Returns at most this many members.
    pub fn limit(mut self, members: u64) -> Self {
        self.request.limit = Some(signed(members));
        self
    }
}

fn pairs(members: Vec<pb::ScoredMember>) -> Vec<(String, f64)> {
    members
        .into_iter()
        .map(|scored| (scored.member, scored.score))
        .collect()
}

/// A range as Redis spells it. `Debug` gives the shortest text that reads back as the same float.
fn bounds(scores: impl RangeBounds<f64>) -> (String, String) {
    let spell = |bound: Bound<&f64>, unbounded: &str| match bound {
        Bound::Included(score) => format!("{score:?}"),
        Bound::Excluded(score) => format!("({score:?}"),
        Bound::Unbounded => unbounded.into(),
    };
    (
        spell(scores.start_bound(), "-inf"),
        spell(scores.end_bound(), "+inf"),
    )
}
