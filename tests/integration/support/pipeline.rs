//! A Pipeline stream that stays open.

use tallybox::pb;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use super::{Client, in_time};

pub struct Pipeline {
    messages: mpsc::UnboundedSender<pb::PipelineRequest>,
    answers: Streaming<pb::PipelineResponse>,
}

impl Pipeline {
    pub async fn open(client: &Client) -> Self {
        let (messages, sent) = mpsc::unbounded_channel();
        let mut grpc = client.grpc();
        let opened = in_time(
            "the stream opens",
            grpc.pipeline(UnboundedReceiverStream::new(sent)),
        )
        .await;
        Self {
            messages,
            answers: opened.unwrap().into_inner(),
        }
    }

    pub fn send(&self, operations: Vec<pb::Operation>) {
        // If the stream has ended, the next answer says why.
        _ = self.messages.send(pb::PipelineRequest {
            operations,
            ..Default::default()
        });
    }

    pub async fn next(&mut self) -> Result<pb::PipelineResponse, Status> {
        let answer = in_time("the next answer", self.answers.message()).await?;
        Ok(answer.expect("the stream stays open, or fails"))
    }
}
