//! Publishing. Subscriptions are streams, and belong to the engine.

use super::{Op, Replies, Scope};
use crate::{command::Command, config::Access, error::Result, pb};

impl Op for pb::PublishRequest {
    type Response = pb::PublishResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let channel = scope.key_in("channel", &self.channel)?;
        // A channel is no key to Redis. Routing by it all the same keeps its messages in order.
        let publish = Command::write("PUBLISH", channel.clone())
            .on_keys([])
            .expendable();
        Ok(publish
            .arg(scope.channel(channel))
            .arg(scope.data(&self.data)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        replies.one().map(|_| pb::PublishResponse {})
    }
}
