//! What tools such as grpcurl learn from the server.

use std::collections::HashMap;

use prost::Message;
use prost_types::FileDescriptorProto;
use tonic::{Request, Status, client::Grpc};
use tonic_prost::ProstCodec;
// The two versions differ only in their package, so these messages serve both.
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, ServerReflectionResponse,
    server_reflection_request::MessageRequest as Question,
    server_reflection_response::MessageResponse as Reply,
};

use crate::support::*;

const VERSIONS: [&str; 2] = ["v1", "v1alpha"];

async fn ask(server: &Tallybox, version: &str, question: Question) -> Result<Reply, Status> {
    let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(question),
    };
    let codec = ProstCodec::<_, ServerReflectionResponse>::default();
    let mut grpc = Grpc::new(server.channel());
    grpc.ready().await.unwrap();
    let replies = grpc.server_streaming(Request::new(request), path.parse().unwrap(), codec);
    let reply = replies.await?.into_inner().message().await?;
    Ok(reply.unwrap().message_response.unwrap())
}

async fn services(server: &Tallybox, version: &str) -> Vec<String> {
    match ask(server, version, Question::ListServices(String::new())).await {
        Ok(Reply::ListServicesResponse(list)) => list
            .service
            .into_iter()
            .map(|service| service.name)
            .collect(),
        other => panic!("no list of services: {other:?}"),
    }
}

/// The file that defines `symbol`, and all that it imports, by name.
async fn describe(
    server: &Tallybox,
    version: &str,
    symbol: &str,
) -> HashMap<String, FileDescriptorProto> {
    let mut files = HashMap::new();
    let mut questions = vec![Question::FileContainingSymbol(symbol.into())];
    while let Some(question) = questions.pop() {
        let Ok(Reply::FileDescriptorResponse(reply)) = ask(server, version, question.clone()).await
        else {
            panic!("{version} cannot answer {question:?}");
        };
        for encoded in reply.file_descriptor_proto {
            let file = FileDescriptorProto::decode(&encoded[..]).unwrap();
            let unknown = file
                .dependency
                .iter()
                .filter(|name| !files.contains_key(*name));
            questions.extend(unknown.cloned().map(Question::FileByFilename));
            files.insert(file.name().to_owned(), file);
        }
    }
    files
}

#[tokio::test]
async fn both_versions_list_and_describe_every_service() {
    let server = Deployment::standalone().await.server;
    for version in VERSIONS {
        let listed = services(&server, version).await;

        for service in [
            "tallybox.v1.CacheService",
            "tallybox.v1.AdminService",
            "envoy.service.ratelimit.v3.RateLimitService",
            "grpc.health.v1.Health",
        ] {
            assert!(
                listed.iter().any(|name| name == service),
                "{version} lists {listed:?}"
            );
        }
        for service in listed {
            assert!(!describe(&server, version, &service).await.is_empty());
        }
    }
}

#[tokio::test]
async fn every_rpc_comes_with_its_comment() {
    let server = Deployment::standalone().await.server;
    for version in VERSIONS {
        let files = describe(&server, version, "tallybox.v1.CacheService.Get").await;

        let file = &files["tallybox/v1/service.proto"];
        let places = &file.source_code_info.as_ref().unwrap().location;
        // In a descriptor, field 6 holds the services, and their field 2 the methods.
        let rpcs = places
            .iter()
            .filter(|place| matches!(place.path[..], [6, _, 2, _]));
        let commented = rpcs
            .filter(|place| !place.leading_comments().is_empty())
            .count();
        assert_eq!(
            commented,
            file.service
                .iter()
                .map(|service| service.method.len())
                .sum::<usize>()
        );
    }
}
