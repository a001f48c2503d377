package io.tallybox.client;

import com.google.protobuf.Descriptors.Descriptor;
import com.google.protobuf.Descriptors.FieldDescriptor;
import com.google.protobuf.Duration;
import com.google.protobuf.Message;
import io.grpc.MethodDescriptor;
import io.grpc.protobuf.ProtoMethodDescriptorSupplier;
import io.tallybox.v1.AdminServiceGrpc;
import io.tallybox.v1.CacheServiceGrpc;
import io.tallybox.v1.Operation;
import io.tallybox.v1.OperationResult;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** What the descriptors say of an RPC. A field that it lacks is null. */
record Rpc(
    MethodDescriptor<Message, Message> method,
    Descriptor requestType,
    boolean harmless,
    FieldDescriptor operationCase,
    FieldDescriptor resultCase,
    FieldDescriptor requestId,
    FieldDescriptor requestIdTtl,
    FieldDescriptor waitTime) {

  /** With a Batch's limit on operations, this keeps it under the default max_request_size. */
  private static final int MAX_OPERATION_SIZE = 16 << 10;

  /** The RPCs that need no request id to be safe to run twice. */
  private static final Set<String> HARMLESS =
      Set.of(
          ("Get MGet TTL Inspect Scan GetInt InspectRateLimit ZRank ZCard ZRange ZRangeByScore "
                  + "HGet HGetAll GetOrLease RenewLease Acquire Status Top")
              .split(" "));

  private static final Map<Descriptor, Rpc> BY_REQUEST =
      Stream.of(CacheServiceGrpc.getServiceDescriptor(), AdminServiceGrpc.getServiceDescriptor())
          .flatMap(service -> service.getMethods().stream())
          .map(Rpc::describe)
          .collect(Collectors.toMap(Rpc::requestType, rpc -> rpc));

  static Rpc of(Message request) {
    return BY_REQUEST.get(request.getDescriptorForType());
  }

  @SuppressWarnings("unchecked") // Every request and response is a Message.
  private static Rpc describe(MethodDescriptor<?, ?> method) {
    var schema =
        ((ProtoMethodDescriptorSupplier) method.getSchemaDescriptor()).getMethodDescriptor();
    Descriptor request = schema.getInputType();
    return new Rpc(
        (MethodDescriptor<Message, Message>) method,
        request,
        HARMLESS.contains(schema.getName()),
        caseFor(Operation.getDescriptor(), request),
        caseFor(OperationResult.getDescriptor(), schema.getOutputType()),
        request.findFieldByName("request_id"),
        request.findFieldByName("request_id_ttl"),
        request.findFieldByName("wait"));
  }

  private static FieldDescriptor caseFor(Descriptor cases, Descriptor type) {
    return cases.getFields().stream()
        .filter(field -> field.getMessageType() == type)
        .findAny()
        .orElse(null);
  }

  /** An operation never waits, and a large one would hold up the others. */
  boolean fitsBatch(Message request) {
    boolean waits =
        waitTime != null
            && !(request.hasField(waitTime)
                && request.getField(waitTime).equals(Duration.getDefaultInstance()));
    return operationCase != null && !waits && request.getSerializedSize() <= MAX_OPERATION_SIZE;
  }
}
